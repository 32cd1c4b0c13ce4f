"""What one request may ask for in all. The choices multiply what is harmless in one of them."""

from chitu.frontend.admission import AdmittedPrompt
from chitu.frontend.errors import RequestError
from chitu.protocol.messages import Request

MAX_CHOICES = 1024  # prompts times n
# The engine reads these between two steps, in about a tenth of a second.
MAX_TOKENS = 2**20
MAX_GRAMMAR_CHARACTERS = 2**24
MAX_LOGPROBS = 2**20  # that the front holds at once, at over 100 bytes each


class Quota:
    """It is charged prompt by prompt, so that a request is refused before all of it is read."""

    def __init__(self, choices: int, *, stream: bool) -> None:
        if choices > MAX_CHOICES:
            raise RequestError(f"The prompts times n must be at most {MAX_CHOICES}.", "prompt")
        self._alone, self._stream = choices == 1, stream
        self._tokens = self._grammar = self._logprobs = 0

    def charge(self, job: AdmittedPrompt) -> None:
        n, request = len(job.requests), job.requests[0]
        if request.prompt_logprobs is not None:
            self._logprobs += n * len(job.tokens) * (1 + request.prompt_logprobs)
        if not self._alone:  # or else the context bounds these
            self._tokens += n * _tokens_in(request)
            self._grammar += n * len(request.grammar or "")
            if request.logprobs is not None and not self._stream:
                self._logprobs += n * request.max_tokens * (1 + request.logprobs)
        for total, limit, what in (
            (self._tokens, MAX_TOKENS, "prompt tokens and tokens in fields such as logit_bias"),
            (self._grammar, MAX_GRAMMAR_CHARACTERS, "characters of grammar"),
            (self._logprobs, MAX_LOGPROBS, "logprobs, each alternative counted"),
        ):
            if total > limit:
                raise RequestError(
                    f"The choices of one request may have {limit:,} {what}, and these would have "
                    "more. Lower n or max_tokens, or split the request."
                )


def _tokens_in(request: Request) -> int:
    sampling, budget = request.sampling, request.reasoning_budget
    lists = (request.prompt, sampling.logit_bias, sampling.allowed_tokens, *sampling.bad_words)
    return sum(map(len, lists)) + (len(budget.texts) if budget else 0)
