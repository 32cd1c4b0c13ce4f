"""What the server and the offline LLM class stand on."""

import asyncio
from collections.abc import Sequence
from typing import Self

from chitu.client.admission import Admission, Prompt
from chitu.client.defaults import Defaults
from chitu.client.engine import Engine
from chitu.client.generation import Generation
from chitu.client.observer import Observer
from chitu.client.params import SamplingParams
from chitu.client.process import EngineProcess
from chitu.config.checkpoint import fetch_metadata
from chitu.config.schema import Config, ModelConfig
from chitu.protocol.messages import Ready, Vocabulary
from chitu.text.tokenizer import Tokenizer


class Client:
    """A model that is ready to serve. It belongs to the event loop that connected it."""

    def __init__(
        self, config: Config, engine: Engine, ready: Ready, tokenizer: Tokenizer, defaults: Defaults
    ) -> None:
        self.model = config.serve.served_model_name or config.models.name
        self.engine = engine
        self.ready = ready
        self.tokenizer = tokenizer
        self.observers: list[Observer] = []
        self._admission = Admission(tokenizer, defaults, ready, config.infer.seed)

    @classmethod
    async def connect(cls, config: Config, process: EngineProcess) -> Self:
        engine = Engine(process, config.infer.watchdog_timeout)
        try:
            await engine.wait_until_fits()  # nothing is downloaded for a model that is refused
            tokenizer, defaults = await asyncio.to_thread(_load_metadata, config.models)
            ready = await engine.wait_until_ready(Vocabulary(tokenizer.size))
        except BaseException:
            engine.close()
            raise
        return cls(config, engine, ready, tokenizer, defaults)

    async def admit(self, prompts: Sequence[tuple[Prompt, SamplingParams]]) -> Generation:
        """All the prompts or none. A thread reads them, so that a long one stalls no stream."""
        jobs = await asyncio.to_thread(lambda: [self._admission.admit(*each) for each in prompts])
        return Generation(self.engine, self.tokenizer, jobs, self.observers)


def _load_metadata(model: ModelConfig) -> tuple[Tokenizer, Defaults]:
    folder = fetch_metadata(model.location)
    tokenizer_folder = fetch_metadata(model.tokenizer_path) if model.tokenizer_path else folder
    return Tokenizer.load(tokenizer_folder), Defaults.load(folder)
