"""The scheduler's half of prefill/decode disaggregation.

On a prefill worker, a request stops at its first token, and its ranks export its KV. It keeps its
pages until the router aborts it, so the size of the cache also bounds the exports.

On a decode worker, a request gets a slot and pages, and its ranks fetch what the prefix cache lacks
while other steps go on. It starts once every rank has its part. Only a step writes to pages, so
data that arrives after an abort does no harm.
"""

from bisect import insort

from chitu.protocol.messages import KVHandle, Output
from chitu.protocol.step import KVFetch, KVTransfers, Step, StepResult
from chitu.scheduler.policies import MAX_CANDIDATES
from chitu.scheduler.scheduler import Scheduled, Scheduler
from chitu.scheduler.sequence import Sequence


class PDSchedulerConnector:
    """A SchedulerConnector. A claimed sequence goes from waiting to fetching to fetched."""

    def __init__(self) -> None:
        self.loaded_bytes = 0
        self._waiting: list[Sequence] = []  # by priority, and then by age
        self._fetching: dict[int, Sequence] = {}  # by request id
        self._fetched: dict[int, Sequence] = {}
        self._released: list[int] = []  # ids that the ranks have not been told of yet

    @property
    def num_loading(self) -> int:
        return len(self._waiting) + len(self._fetching) + len(self._fetched)

    @property
    def busy(self) -> bool:
        return bool(self._released)

    def claim(self, seq: Sequence) -> bool:
        if not seq.request.kv_handle:
            return False
        seq.cached_tokens = 0  # the prefill worker has counted its prompt
        insort(self._waiting, seq, key=lambda each: -each.request.priority)
        return True

    def schedule_loads(self, scheduler: Scheduler, step: Step, now: float) -> None:
        transfers = KVTransfers(release=self._released, unpack=list(self._fetched))
        for seq in self._fetched.values():
            scheduler.start(seq, seq.num_expected - 1, step)
        self._released, self._fetched = [], {}
        for seq in self._waiting[:MAX_CANDIDATES]:
            if scheduler.waiting or not scheduler.free_slots:  # preempted sequences go first
                break
            if (cached := scheduler.match_prefix(seq)) is None:
                continue  # another sequence is fetching the same prefix
            if not scheduler.allocate(seq, cached, seq.num_expected - 1, step):
                break
            request, slot = seq.request, seq.block_table.slot
            assert request.kv_handle
            self._waiting.remove(seq)
            self._fetching[request.id] = seq
            transfers.fetch.append(KVFetch(request.id, slot, request.kv_handle, cached))
        if self._fetching or transfers.release or transfers.unpack:
            step.transfers = transfers

    def schedule_saves(self, scheduled: Scheduled, step: Step) -> None:
        for seq, positions in scheduled.items():
            if seq.request.keeps_kv and seq.num_scheduled + positions >= seq.num_expected:
                step.transfers = step.transfers or KVTransfers()
                step.transfers.pack.append((seq.request.id, seq.block_table.slot, seq.num_expected))

    def keeps_pages(self, seq: Sequence, output: Output, result: StepResult) -> bool:
        if not (seq.request.keeps_kv and output.finish == "length"):
            return False
        output.finish = None  # a decode worker goes on with it
        output.kv_handle = KVHandle(output.id, seq.max_len - 1, result.kv_addresses)
        return True

    def update(self, scheduler: Scheduler, result: StepResult) -> list[Output]:
        for request_id, size in result.fetched.items():
            if seq := self._fetching.pop(request_id, None):
                self._fetched[request_id] = seq
                self.loaded_bytes += size
        failures = []
        for request_id, error in result.fetch_errors.items():
            if request_id in self._fetching:
                scheduler.remove(request_id)
                failures.append(Output(id=request_id, finish="error", error=error, retryable=True))
        return failures

    def release(self, seq: Sequence) -> None:
        request = seq.request
        loading = self._fetching.pop(request.id, None) or self._fetched.pop(request.id, None)
        if loading or request.keeps_kv:
            self._released.append(request.id)
        elif request.kv_handle and seq in self._waiting:
            self._waiting.remove(seq)
