"""The models behind one front: dividing memory among them, and finding one by a request's name."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

from chitu.errors import ChituError
from chitu.frontend.adapters import ModelSpec
from chitu.frontend.backend import Backend, EngineClient
from chitu.frontend.client import Client
from chitu.frontend.errors import RequestError, UnknownModelError
from chitu.protocol.messages import Adapter, MemoryNeeds, Task
from chitu.utils.progress import gib

log = logging.getLogger(__name__)

_MAX_NAME = 256  # characters that an error repeats
_VERBS: dict[Task, str] = {"generate": "generates text", "embed": "embeds", "score": "reranks"}
_ROUTES: dict[Task, str] = {
    "generate": "/v1/chat/completions and the other routes that generate",
    "embed": "/v1/embeddings",
    "score": "/v1/rerank",
}


class ServedModel(NamedTuple):
    """A model, or an adapter on one."""

    name: str
    client: Client
    adapter: Adapter | None = None


class ServedModels:
    """Every model and adapter by name. It belongs to the event loop that connected it."""

    def __init__(self, specs: Sequence[ModelSpec], clients: Sequence[Client]) -> None:
        self.specs, self.clients = specs, clients
        self.thread_pools = clients[0].thread_pools  # for bodies, whose model is not known yet
        self.targets = {client.model: ServedModel(client.model, client) for client in clients}
        self._defaults = [spec.default or spec.name for spec in specs]
        # A mistyped name must not reach the wrong weights.
        [first, *others] = specs
        serve = first.config.serve
        self._takes_any_name = not (others or serve.lora_modules or serve.lora_dir)

    @classmethod
    async def connect(cls, specs: Sequence[ModelSpec], backends: Sequence[Backend]) -> Self:
        """Engines load one after another: each uses every core, and a GPU measures what is free."""
        clients = []
        try:
            sizes = await _divide(specs, backends) if len(specs) > 1 else [None]
            for spec, backend, size in zip(specs, backends, sizes, strict=True):
                if size and isinstance(backend, EngineClient):
                    log.info("Loading %s, which may take %s", spec.name, gib(size))
                    backend.grant(size)
                clients.append(await Client.connect(spec.config, backend))
            models = cls(specs, clients)
            for spec, client in zip(specs, clients, strict=True):
                for name, adapter in spec.adapters.items():
                    await models.add_adapter(name, client, adapter)
        except BaseException:
            for client in clients:
                client.close()
            for backend in backends:
                backend.close()
            raise
        return models

    def find(self, name: object, task: Task | None = None) -> ServedModel:
        """With no name, the first model that does the task."""
        target = self.targets.get(name) if isinstance(name, str) else None
        if not target and name not in (None, "") and not self._takes_any_name:
            raise self.unknown(name)
        if not target:
            defaults = [self.targets[each] for each in self._defaults]
            target = next((t for t in defaults if t.client.ready.task == task), defaults[0])
        if task and (own := target.client.ready.task) != task:
            raise RequestError(f"{target.name} {_VERBS[own]}: it serves {_ROUTES[own]}.", "model")
        return target

    def unknown(self, name: object) -> UnknownModelError:
        known = "The models here are" if len(self.targets) > 1 else "The only model here is"
        message = f"There is no {repr(name)[:_MAX_NAME]}. {known} {', '.join(self.targets)}."
        return UnknownModelError(message, "model")

    def listed(self) -> list[ServedModel]:
        """In the order that they were named in. Clients take the first if they are given none."""
        return [self.targets[name] for name in dict.fromkeys([*self._defaults, *self.targets])]

    async def add_adapter(
        self, name: str, client: Client, adapter: Adapter, *, replace: bool = False
    ) -> None:
        self._check_free(name, replace)
        try:
            await client.check_adapter(adapter)
        except RequestError as error:
            raise RequestError(
                f"The adapter {name} does not suit {client.model}: {error}"
            ) from None
        self._check_free(name, replace)  # another call may have taken it meanwhile
        self.targets[name] = ServedModel(name, client, adapter)

    def remove_adapter(self, name: str) -> None:
        """Requests that have been admitted still finish with it."""
        if not (target := self.targets.get(name)):
            raise self.unknown(name)
        if not target.adapter or name in self._defaults:
            raise RequestError(f"{name} is one of this server's models.", "lora_name")
        del self.targets[name]

    def check_alive(self) -> None:
        for client in self.clients:
            client.engine.check_alive()

    async def failed(self) -> None:
        """Waits until an engine fails. The others are then closed, for the same reason."""
        engines = [client.engine for client in self.clients]
        waits = [asyncio.create_task(engine.failed.wait()) for engine in engines]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        first = next(client for client in self.clients if client.engine.failure)
        for engine in engines:
            engine.close(f"{first.model}: {first.engine.failure}")

    def close(self) -> None:
        for client in self.clients:
            client.engine.close()

    def _check_free(self, name: str, replace: bool) -> None:
        if (target := self.targets.get(name)) and not (replace and target.adapter):
            raise RequestError(f"The name {name} is taken.", "lora_name")


async def _divide(specs: Sequence[ModelSpec], backends: Sequence[Backend]) -> list[int]:
    needs = {}
    for spec, backend in zip(specs, backends, strict=True):
        assert isinstance(backend, EngineClient)
        try:
            needs[spec.name] = await backend.wait_for_needs()
        except ChituError as error:
            raise ChituError(f"{spec.name}: {error}") from None
    utilization = max(spec.config.infer.memory_utilization for spec in specs)
    return list(divide_memory(needs, utilization).values())


def divide_memory(needs: dict[str, MemoryNeeds], utilization: float) -> dict[str, int]:
    """The bytes for each rank of each model.

    Every model gets the least that it runs in. The rest is shared equally, except that what one
    model has no use for goes to those that have.
    """
    sizes: dict[str, list[int]] = {name: [] for name in needs}
    for device in {device for each in needs.values() for device in each.devices}:
        ranks = +Counter({name: each.devices.count(device) for name, each in needs.items()})
        usable = int(min(needs[name].available for name in ranks) * utilization)
        spare = usable - sum(needs[name].least * count for name, count in ranks.items())
        if spare < 0:
            parts = ", ".join(
                f"{gib(needs[name].least * n)} for {name}" for name, n in ranks.items()
            )
            raise ChituError(
                f"the models need {parts}, but only {gib(usable)} is usable on {device} "
                "(free memory × infer.memory_utilization). Serve fewer, or quantise one"
            )
        extra, waiting = {}, ranks.total()
        for name in sorted(ranks, key=lambda name: needs[name].most - needs[name].least):
            extra[name] = min(needs[name].most - needs[name].least, spare // waiting)
            spare, waiting = spare - extra[name] * ranks[name], waiting - ranks[name]
        for name in ranks:  # what no cache can use leaves room for drafters
            sizes[name].append(needs[name].least + extra[name] + spare // ranks.total())
    return {name: min(each) for name, each in sizes.items()}
