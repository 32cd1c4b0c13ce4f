"""What the server and the offline LLM class stand on."""

import asyncio
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

from chitu.client.admission import Admission
from chitu.client.backend import Backend
from chitu.client.generation import Generation
from chitu.client.metadata import Metadata
from chitu.client.observer import Observer
from chitu.client.params import SamplingParams
from chitu.client.prompts import Prompt
from chitu.config.rules import warn_of_workloads
from chitu.config.schema import Config
from chitu.protocol.messages import ANONYMOUS, Ready
from chitu.text.conversation import Conversation
from chitu.text.detokenizer import Detokenizer

T = TypeVar("T")


class Client:
    """A model that is ready to serve. It belongs to the event loop that connected it."""

    def __init__(self, config: Config, engine: Backend, ready: Ready, metadata: Metadata) -> None:
        self.model = config.serve.served_model_name or config.models.name
        self.engine = engine
        self.ready = ready
        self.tokenizer = metadata.tokenizer
        self.observers: list[Observer] = []
        self._serve = config.serve
        self._admission = Admission(metadata, ready, config.infer.seed)
        self._workers = ThreadPoolExecutor(config.serve.tokenizer_workers, "chitu-tokenizer")

    @classmethod
    async def connect(cls, config: Config, engine: Backend) -> Self:
        return cls(config, engine, *await bring_up(config, engine))

    async def admit(
        self,
        prompts: Sequence[tuple[Prompt, SamplingParams]],
        *,
        request_id: str | None = None,
        priority: int = 1,
        owner: str = ANONYMOUS,
    ) -> Generation:
        """All the prompts or none."""
        admit = self._admission.admit
        jobs = await self._in_worker(lambda: [admit(*each, priority, owner) for each in prompts])
        request_id = request_id or uuid.uuid4().hex
        return Generation(
            request_id, jobs, self.engine, self.tokenizer, self.observers, self._serve
        )

    async def tokenize(self, prompt: str | Conversation, *, add_special_tokens: bool) -> list[int]:
        prompts = self._admission.prompts
        return await self._in_worker(lambda: prompts.tokenize(prompt, add_special_tokens))

    async def detokenize(self, tokens: list[int]) -> str:
        self._admission.prompts.need_text("tokens")
        self._admission.prompts.check_ids(tokens, "tokens")
        detokenizer = Detokenizer(self.tokenizer)
        return await self._in_worker(
            lambda: "".join(map(detokenizer.feed, tokens)) + detokenizer.flush()
        )

    def close(self) -> None:
        """Ends what reads prompts. The engine's process has an owner of its own."""
        self._admission.close()
        self._workers.shutdown(wait=False)

    async def _in_worker(self, work: Callable[[], T]) -> T:
        """Text is read on other threads, so that a long one stalls no stream."""
        return await asyncio.get_running_loop().run_in_executor(self._workers, work)


async def bring_up(config: Config, engine: Backend) -> tuple[Ready, Metadata]:
    warn_of_workloads(config)
    try:
        await engine.wait_until_fits()  # nothing is downloaded for a model that is refused
        load = Metadata.miniature if config.debug.miniature else Metadata.load
        metadata = await asyncio.to_thread(load, config.models)
        return await engine.wait_until_ready(metadata.vocabulary()), metadata
    except BaseException:
        engine.close()
        raise
