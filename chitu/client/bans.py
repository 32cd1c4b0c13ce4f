"""bad_words and allowed_token_ids, as the tokens that the engine rules out."""

from functools import lru_cache

from msgspec import structs

from chitu.client.errors import RequestError
from chitu.client.params import SamplingParams
from chitu.protocol.messages import Sampling
from chitu.text.tokenizer import NO_TEXT, Tokenizer

MAX_BAD_TOKENS = 2**15  # in all spellings of all the words


class Bans:
    def __init__(self, tokenizer: Tokenizer, sampled: range) -> None:
        self._tokenizer, self._sampled = tokenizer, sampled
        self._spellings = lru_cache(1)(self._spell)  # the prompts of one call share their words

    def add(
        self,
        sampling: Sampling,
        params: SamplingParams,
        stop_tokens: frozenset[int],
        needed: frozenset[int],
    ) -> Sampling:
        """Refuses bans that leave no first token. `needed` are allowed without being listed."""
        allowed = set(params.allowed_token_ids or ())
        for token in (min(allowed, default=0), max(allowed, default=0)):
            if token not in self._sampled:
                last = self._sampled[-1]
                message = f"Ids from 0 to {last} can be sampled, and {token} is not one."
                raise RequestError(message, "allowed_token_ids")
        words = self._spellings(tuple(params.bad_words or ()))
        banned = {word[0] for word in words if len(word) == 1}
        candidates = allowed or self._sampled
        if all(token in banned for token in candidates):
            raise RequestError("They rule out every token that is allowed.", "bad_words")
        if params.min_tokens and all(t in banned or t in stop_tokens for t in candidates):
            raise RequestError("Only stop tokens are allowed, so it can't be met.", "min_tokens")
        listed = tuple(allowed | needed) if allowed else ()
        return structs.replace(sampling, allowed_tokens=listed, bad_words=words)

    def _spell(self, words: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        """Each word as it is written after a space, and elsewhere."""
        if words and not self._tokenizer.has_text:
            raise RequestError(NO_TEXT, "bad_words")
        spellings, total = set(), 0
        for word in words:
            try:
                word.encode()
            except UnicodeEncodeError:
                raise RequestError("A word holds a lone surrogate.", "bad_words") from None
            bare = word.lstrip() or word
            for text in (bare, f" {bare}"):
                tokens = self._tokenizer.encode(text, add_special_tokens=False)
                if (total := total + len(tokens)) > MAX_BAD_TOKENS:
                    message = f"With and without a space, they have over {MAX_BAD_TOKENS:,} tokens."
                    raise RequestError(message, "bad_words")
                if tokens and max(tokens) in self._sampled:
                    spellings.add(tuple(tokens))
        return tuple(sorted(spellings))
