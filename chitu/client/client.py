"""What the server and the offline LLM class stand on."""

import asyncio
import uuid
from collections.abc import Callable, Sequence
from typing import Self

from chitu.client.admission import Admission, Job, needs_grammar
from chitu.client.backend import Backend
from chitu.client.errors import naming_prompt
from chitu.client.generation import Generation
from chitu.client.lanes import Lanes
from chitu.client.metadata import Metadata
from chitu.client.observer import Observer
from chitu.client.params import SamplingParams
from chitu.client.prompts import Prompt
from chitu.config.rules import warn_of_workloads
from chitu.config.schema import Config
from chitu.protocol.messages import ANONYMOUS, Ready
from chitu.text.conversation import Conversation
from chitu.text.detokenizer import Detokenizer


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
        return cls(config, engine, *await bring_up(config, engine))

    async def admit(
        self,
        prompts: Sequence[tuple[Prompt, SamplingParams]],
        *,
        request_id: str | None = None,
        priority: int = 1,
        owner: str = ANONYMOUS,
        size: int = 0,
        check: Callable[[Job], None] = lambda _: None,
    ) -> Generation:
        """All the prompts or none. `size` is the bytes that they came in, and `check` may raise."""
        jobs: list[Job] = []

        def admit_all() -> None:
            for index, (prompt, params) in enumerate(prompts):
                with naming_prompt(index, len(prompts)):
                    jobs.append(self._admission.admit(prompt, params, priority, owner))
                check(jobs[-1])

        await self.lanes.run(size, admit_all, grammar=any(needs_grammar(*p) for p in prompts))
        request_id = request_id or uuid.uuid4().hex
        return Generation(
            request_id, self.model, jobs, self.engine, self.tokenizer, self.observers, self._serve
        )

    def tokenize(self, prompt: str | Conversation, *, add_special_tokens: bool) -> list[int]:
        """It blocks, as does `detokenize`: call them in a lane."""
        return self._admission.prompts.tokenize(prompt, add_special_tokens)

    def detokenize(self, tokens: list[int]) -> str:
        self._admission.prompts.need_text("tokens")
        self._admission.prompts.check_ids(tokens, "tokens")
        detokenizer = Detokenizer(self.tokenizer)
        return "".join(map(detokenizer.feed, tokens)) + detokenizer.flush()

    def close(self) -> None:
        """Ends what reads prompts. The engine's process has an owner of its own."""
        self._admission.close()
        self.lanes.close()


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
