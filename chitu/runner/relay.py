"""Carries out a step on a pipeline stage before the last."""

from chitu.models.decoder import Decoder
from chitu.protocol.step import Step, StepResult
from chitu.runner.graph import GraphRunner, Piece
from chitu.runner.storage import Storage


class Relay:
    """It knows nothing of requests: a pipelined step spells out its tokens."""

    def __init__(self, model: Decoder, storage: Storage, *, max_rows: int, replay: bool) -> None:
        self._storage = storage
        self._graph = GraphRunner(model, model.forward, storage.caches, max_rows, replay=replay)

    def run(self, step: Step) -> StepResult:
        self._storage.prepare(step)
        self._graph.run(map(Piece, step.seats, step.starts, step.tokens), reading=step.reading)
        return StepResult()
