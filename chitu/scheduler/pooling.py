"""Packs whole texts into steps, for a model that embeds or scores. Nothing outlasts its step."""

from collections import OrderedDict, deque
from typing import NamedTuple

from chitu.protocol.messages import Load, Output, Request
from chitu.protocol.step import NewRequest, Step, StepResult


class _Text(NamedTuple):
    request: Request
    arrived: float


class PoolingScheduler:
    """Higher priorities go first, and then the oldest.

    But every other step begins with the newest text, so that a query need not wait for the
    thousands of documents that came before it.
    """

    def __init__(self, max_tokens: int, max_texts: int) -> None:
        """A text of more than `max_tokens` has a step to itself."""
        self._max_tokens, self._max_texts = max_tokens, max_texts
        self._waiting: dict[int, OrderedDict[int, _Text]] = {}  # by priority and id; none is empty
        self._running: dict[int, float] = {}  # by id: the seconds that it waited
        self._pending: deque[Step] = deque()
        self._newest_first = False
        self._admitted = self._computed = 0  # tokens

    def add(self, request: Request, now: float) -> None:
        self._waiting.setdefault(request.priority, OrderedDict())[request.id] = _Text(request, now)

    def remove(self, request_id: int) -> None:
        self._running.pop(request_id, None)
        for priority, texts in list(self._waiting.items()):
            if texts.pop(request_id, None) and not texts:
                del self._waiting[priority]

    def flush_cache(self, owner: str) -> None:
        """Nothing is cached."""

    def schedule(self, now: float) -> list[Step] | None:
        if not self._waiting:
            return None
        step, room = Step(has_prefill=True), self._max_tokens
        newest = self._newest_first = not self._newest_first
        while self._waiting and len(step.slots) < self._max_texts:
            texts = self._waiting[max(self._waiting)]
            request, arrived = texts[next(reversed(texts) if newest else iter(texts))]
            if step.slots and len(request.prompt) > room:
                break
            self.remove(request.id)
            self._running[request.id] = max(now - arrived, 0.0)
            step.new_requests.append(NewRequest(len(step.slots), request, [], 0, False))
            step.slots.append(len(step.slots))
            step.counts.append(len(request.prompt))
            room, newest = room - len(request.prompt), False
        self._admitted += sum(step.counts)
        self._pending.append(step)
        return [step]

    def update(self, results: list[StepResult]) -> list[Output]:
        [result], step = results, self._pending.popleft()
        self._computed += sum(step.counts)
        outputs = []
        for new in step.new_requests:
            if (queued := self._running.pop(new.request.id, None)) is None:  # it was aborted
                continue
            error, pooled = result.errors.get(new.slot, ""), result.pooled.get(new.slot, b"")
            output = Output(id=new.request.id, queued=queued, pooled=pooled, error=error)
            output.finish = "error" if error else "stop"
            outputs.append(output)
        return outputs

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._pending)

    def load(self) -> Load:
        return Load(
            running=len(self._running),
            waiting=sum(map(len, self._waiting.values())),
            prompt_tokens=self._admitted,
            prefilled_tokens=self._computed,
        )
