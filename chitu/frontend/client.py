"""The interface to a running model, which the server and the LLM class share."""

import asyncio
import uuid
from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

from chitu.config.rules import warn_of_workloads
from chitu.config.schema import Config
from chitu.frontend.admission import Admission, AdmittedPrompt, Metadata, needs_grammar
from chitu.frontend.backend import Backend
from chitu.frontend.errors import naming_prompt
from chitu.frontend.generation import Generation, Observer
from chitu.frontend.params import SamplingParams
from chitu.frontend.prompts import Prompt
from chitu.protocol.messages import ANONYMOUS, Ready
from chitu.text.conversation import Conversation
from chitu.text.tokenizer import Detokenizer
from chitu.utils.machine import trim_heap

T = TypeVar("T")

SMALL, MEDIUM = 32 * 1024, 256 * 1024  # the upper bounds of two size classes, in bytes
_GRAMMAR_THREADS = 32  # they mostly wait for a child process


def lane_of(size: int) -> int:
    """0 for small, 1 for medium and 2 for large."""
    return bisect_left((SMALL, MEDIUM), size)


class Lanes:
    """Threads for parsing and tokenizing, with a pool for each size class.

    So a large request stalls neither the event loop nor a smaller request. Large work runs one at
    a time, which bounds its memory.
    """

    def __init__(self, threads: int) -> None:
        self._plain = [ThreadPoolExecutor(count, "chitu-text") for count in (threads, threads, 1)]
        counts = (_GRAMMAR_THREADS, _GRAMMAR_THREADS, 1)
        self._grammar = [ThreadPoolExecutor(count, "chitu-grammar") for count in counts]

    async def run(self, size: int, work: Callable[[], T], *, grammar: bool = False) -> T:
        """`size` is the bytes that it reads or writes. Even a short grammar may compile slowly."""
        pool = (self._grammar if grammar else self._plain)[lane_of(size)]
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, work)
        finally:
            if size > MEDIUM:  # or its thread's heap stays as large as the largest request made it
                pool.submit(trim_heap)

    async def run_unless_small(self, size: int, work: Callable[[], T]) -> T:
        """For work whose time follows its size: small work is not worth a thread."""
        return work() if size <= SMALL else await self.run(size, work)

    def close(self) -> None:
        for pool in (*self._plain, *self._grammar):
            pool.shutdown(wait=False)


class Client:
    """A model that is ready to serve. It belongs to the event loop that connected it."""

    def __init__(self, config: Config, engine: Backend, ready: Ready, metadata: Metadata) -> None:
        self.model = config.serve.served_model_name or config.models.name
        self.engine = engine
        self.ready = ready
        self.tokenizer = metadata.tokenizer
        self.defaults = metadata.defaults
        self.observers: list[Observer] = []
        self.lanes = Lanes(config.serve.tokenizer_workers)
        self._serve = config.serve
        self._admission = Admission(metadata, ready, config.infer.seed)

    @classmethod
    async def connect(cls, config: Config, engine: Backend) -> Self:
        return cls(config, engine, *await handshake(config, engine))

    async def admit(
        self,
        prompts: Sequence[tuple[Prompt, SamplingParams]],
        *,
        request_id: str | None = None,
        priority: int = 1,
        owner: str = ANONYMOUS,
        size: int = 0,
        check: Callable[[AdmittedPrompt], None] = lambda _: None,
    ) -> Generation:
        """Admits all the prompts or none. `size` is their bytes, and `check` may refuse one."""
        admitted: list[AdmittedPrompt] = []

        def admit_all() -> None:
            for index, (prompt, params) in enumerate(prompts):
                with naming_prompt(index, len(prompts)):
                    admitted.append(self._admission.admit(prompt, params, priority, owner))
                check(admitted[-1])

        await self.lanes.run(size, admit_all, grammar=any(needs_grammar(*p) for p in prompts))
        request_id = request_id or uuid.uuid4().hex
        return Generation(
            request_id,
            self.model,
            admitted,
            self.engine,
            self.tokenizer,
            self.observers,
            self._serve,
        )

    def tokenize(self, prompt: str | Conversation, *, add_special_tokens: bool) -> list[int]:
        """It blocks, as does `detokenize`: call them in a thread pool."""
        return self._admission.prompts.tokenize(prompt, add_special_tokens)

    def detokenize(self, tokens: list[int]) -> str:
        self._admission.prompts.need_text("tokens")
        self._admission.prompts.check_ids(tokens, "tokens")
        detokenizer = Detokenizer(self.tokenizer)
        return "".join(map(detokenizer.feed, tokens)) + detokenizer.flush()

    def close(self) -> None:
        """Stops the threads and the grammar checker. It does not stop the engine."""
        self._admission.close()
        self.lanes.close()


async def handshake(config: Config, engine: Backend) -> tuple[Ready, Metadata]:
    """Waits for the engine to load, and meanwhile reads the tokenizer and its like."""
    warn_of_workloads(config)
    try:
        await engine.wait_until_fits()  # nothing is downloaded for a model that is refused
        load = Metadata.miniature if config.debug.miniature else Metadata.load
        metadata = await asyncio.to_thread(load, config.models)
        return await engine.wait_until_ready(metadata.vocabulary()), metadata
    except BaseException:
        engine.close()
        raise
