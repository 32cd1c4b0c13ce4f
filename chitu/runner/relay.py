"""Carries out a step on a pipeline stage before the last."""

from collections.abc import Sequence
from concurrent.futures import Future

from chitu.models.decoder import Decoder
from chitu.protocol.step import Outcome, Step, StepResult
from chitu.runner.graph import GraphRunner, Piece
from chitu.runner.storage import Storage
from chitu.runner.trace import Run, Trace, size_of_pass


class Relay:
    """It knows nothing of requests: a pipelined step spells out its tokens."""

    def __init__(
        self, model: Decoder, storage: Storage, *, max_rows: int, buckets: Sequence[int]
    ) -> None:
        self._ops, self._storage = model.ops, storage
        self._graph = GraphRunner(model, model.forward, storage.caches, max_rows, buckets)
        self._nothing: Future[StepResult] = Future()
        self._nothing.set_result(StepResult())

    def __call__(self, step: Step) -> Outcome:
        self._storage.prepare(step)
        pieces = list(map(Piece, step.seats, step.starts, step.tokens))
        self._graph.run(pieces, reading=step.reading)
        return self._nothing

    def traced(self, trace: Trace) -> Run:
        trace.probe(self._graph, "run", "forward", size_of_pass)
        return trace.steps(self, self._ops)
