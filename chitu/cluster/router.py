"""Routes each request to a replica, or to a prefill and then a decode worker, with failover.

The router holds every request's tokens, and sampling depends on nothing else. So when a worker is
lost, any other can resume its requests and give the same output.
"""

import asyncio
import logging
import random
import secrets
import time
from bisect import insort
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from chitu.checkpoint import architecture_at_hand, describe
from chitu.cluster.pool import WorkerClient, WorkerPool, sum_loads
from chitu.config.rules import Role
from chitu.config.schema import Balancing, Config, PrefillWorker
from chitu.errors import ChituError
from chitu.frontend.backend import Backend
from chitu.frontend.errors import UnavailableError
from chitu.protocol.cache import page_keys, root_key
from chitu.protocol.messages import (
    Abort,
    Flush,
    Image,
    KVHandle,
    Load,
    Output,
    Ready,
    Request,
    Submit,
    Vocabulary,
)
from chitu.utils.sockets import WILDCARDS

log = logging.getLogger(__name__)

_MAX_FAILURES = 4  # in a row, with no new token: a request may be what kills its workers
# cache_aware skips a worker that runs more than twice the least busy one's requests, plus this.
_IMBALANCE_SLACK = 4


class Attempt(NamedTuple):
    """A request on one worker, under an id of its own."""

    worker: WorkerClient
    id: int


@dataclass(eq=False)
class RoutedRequest:
    """A request's state across all of its attempts."""

    request: Request
    generated: list[int] = field(default_factory=list)
    attempt: Attempt | None = None  # None while it waits for a worker
    # The prefill worker that holds its KV cache, until a decode worker has fetched that.
    kv_source: tuple[Attempt, KVHandle] | None = None
    arrival: float = field(default_factory=time.monotonic)
    waited: float = 0.0  # for a worker to take it
    failures: int = 0
    last_error: str = ""
    unroutable_since: float | None = None  # no healthy worker could take it


class Prefix(NamedTuple):
    """What decides the pages that a request could reuse."""

    tokens: list[int]
    extra_keys: tuple[str, ...]
    images: tuple[Image, ...] = ()


class LoadBalancer:
    """Chooses by what the router has sent to each worker, which is fresher than any report."""

    def __init__(self, algorithm: Balancing, seed: int) -> None:
        self._choose: Callable[[Sequence[WorkerClient], Prefix], WorkerClient] = getattr(
            self, f"_{algorithm}"
        )
        self._rng, self._turns = random.Random(seed), count(1)
        self._last_turn: defaultdict[WorkerClient, int] = defaultdict(int)
        # The pages that each worker is likely to have, by key and with their owner, stalest first.
        self._prefixes: defaultdict[WorkerClient, OrderedDict[bytes, str]] = defaultdict(
            OrderedDict
        )

    def choose(self, workers: Sequence[WorkerClient], prefix: Prefix) -> WorkerClient:
        worker = self._choose(workers, prefix)
        self._last_turn[worker] = next(self._turns)
        return worker

    def forget(self, worker: WorkerClient, owner: str | None = None) -> None:
        """Forgets the pages that it had cached for `owner`, or all of them."""
        known = self._prefixes.pop(worker, OrderedDict())
        if owner:
            self._prefixes[worker].update(each for each in known.items() if each[1] != owner)

    def _random(self, workers: Sequence[WorkerClient], _: Prefix) -> WorkerClient:
        return self._rng.choice(workers)

    def _round_robin(self, workers: Sequence[WorkerClient], _: Prefix) -> WorkerClient:
        return min(workers, key=self._last_turn.__getitem__)

    def _shortest_queue(self, workers: Sequence[WorkerClient], _: Prefix) -> WorkerClient:
        return min(workers, key=lambda worker: (len(worker.running), self._last_turn[worker]))

    def _power_of_two_choices(
        self, workers: Sequence[WorkerClient], prefix: Prefix
    ) -> WorkerClient:
        return self._shortest_queue(self._rng.sample(workers, min(2, len(workers))), prefix)

    def _cache_aware(self, workers: Sequence[WorkerClient], prefix: Prefix) -> WorkerClient:
        assert workers[0].welcome
        ready, root = workers[0].welcome.ready, root_key(prefix.extra_keys)
        keys = list(
            page_keys(root, prefix.tokens, ready.page_size, ready.lookahead, 0, prefix.images)
        )
        most = 2 * min(len(worker.running) for worker in workers) + _IMBALANCE_SLACK
        hits = {
            worker: len(list(takewhile(self._prefixes[worker].__contains__, keys)))
            for worker in workers
            if len(worker.running) <= most
        }
        # A short hit is only a chat template, and would draw every request to one worker.
        enough = max(hits.values()) if 4 * max(hits.values()) >= len(keys) else 0
        worker = self._shortest_queue([each for each in hits if hits[each] >= enough], prefix)
        known = self._prefixes[worker]
        for key in reversed(keys):  # a prefix outlives what follows it, as in the worker's cache
            known[key] = prefix.extra_keys[0]
            known.move_to_end(key)
        assert worker.welcome
        while len(known) > worker.welcome.ready.cache_tokens // ready.page_size:
            known.popitem(last=False)
        return worker


class Router(Backend):
    """A queue for each role. A request waits there until a healthy worker has room for it."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config, self._settings = config, config.dp_config.router
        self.pool = WorkerPool(config.dp_config, self._on_output, self._on_change)
        first, seed = self._settings.load_balancer_algorithm, config.infer.fixed_seed
        self._balancers = {
            role: LoadBalancer(
                self._settings.decode_algorithm or first if role == "decode" else first, seed
            )
            for role in self.pool.roles
        }
        self._requests: dict[int, RoutedRequest] = {}  # by the request's id
        self._by_attempt: dict[int, RoutedRequest] = {}
        self._waiting: dict[Role, list[RoutedRequest]] = {role: [] for role in self.pool.roles}
        self._attempt_ids = count(secrets.randbits(62))  # unlike an earlier router's
        self._timer: asyncio.TimerHandle | None = None

    @property
    def load(self) -> Load:
        workers, own = self.pool.workers, Load(waiting=sum(map(len, self._waiting.values())))
        whole = sum_loads([own, *(worker.load for worker in workers)])
        return replace(whole, cache_usage=whole.cache_usage / len(workers))

    @property
    def slots(self) -> int:
        decoding = self.pool.healthy(self.pool.roles[-1])
        return max(sum(worker.welcome.slots for worker in decoding if worker.welcome), 1)

    async def wait_until_fits(self) -> None:
        """Each worker checks that for itself."""

    async def wait_until_ready(self, vocabulary: Vocabulary) -> Ready:
        """Waits for every worker, but only for `patience` seconds once each role has one."""
        pool, deadline = self.pool, float("inf")
        pool.connect(describe(await asyncio.to_thread(architecture_at_hand, self._config)))
        while not all(worker.healthy for worker in pool.workers) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
            super().check_alive()
            if pool.mismatch:
                raise ChituError(pool.mismatch)
            usable = all(map(pool.healthy, pool.roles))
            deadline = (
                min(deadline, time.monotonic() + self._settings.patience)
                if usable
                else float("inf")
            )
        readies = [worker.welcome.ready for worker in pool.workers if worker.welcome]
        least = min(readies, key=lambda ready: ready.max_seq_len)
        return replace(
            readies[-1], max_seq_len=least.max_seq_len, context_reason=least.context_reason
        )

    def check_alive(self) -> None:
        super().check_alive()
        for role in self.pool.roles:
            if not self.pool.healthy(role):
                raise UnavailableError(f"No {role} worker is healthy: see /workers.")

    def flush(self, owner: str) -> None:
        self.check_alive()
        for worker in self.pool.workers:
            worker.send(Flush(owner))
            self._balancers[worker.role].forget(worker, owner)

    def _start(self, requests: list[Request]) -> None:
        for request in requests:
            self._requests[request.id] = routed = RoutedRequest(request)
            self._enqueue(routed)
        self._dispatch()

    def _stop(self, ids: list[int]) -> None:
        for request_id in ids:
            self._withdraw(self._requests.pop(request_id))
        self._dispatch()

    def _disconnect(self) -> None:
        for routed in self._requests.values():
            self._withdraw(routed)
        self._requests.clear()
        self.pool.close()

    def _role(self, routed: RoutedRequest) -> Role:
        return "decode" if routed.kv_source else self.pool.roles[0]

    def _enqueue(self, routed: RoutedRequest) -> None:
        waiting = self._waiting[self._role(routed)]
        insort(waiting, routed, key=lambda each: (-each.request.priority, each.request.id))

    def _dispatch(self) -> None:
        """Sends what workers have room for, and fails what has had no worker for too long."""
        for role, waiting in self._waiting.items():
            workers, position = self.pool.healthy(role), 0
            while position < len(waiting):
                routed = waiting[position]
                eligible = [worker for worker in workers if _fits_context(worker, routed.request)]
                if not eligible:
                    position += self._keep_waiting(routed, role)
                    continue
                routed.unroutable_since, tokens = None, routed.request.prompt + routed.generated
                if not (free := [worker for worker in eligible if _has_room(worker, len(tokens))]):
                    break
                del waiting[position]
                prefix = Prefix(tokens, routed.request.extra_keys, routed.request.images)
                self._send(routed, self._balancers[role].choose(free, prefix), len(tokens))

    def _keep_waiting(self, routed: RoutedRequest, role: Role) -> bool:
        now, patience = time.monotonic(), self._settings.patience
        routed.unroutable_since = routed.unroutable_since or now
        if now - routed.unroutable_since >= patience:
            self._fail(routed, f"No {role} worker could take the request for {patience:g} s.")
            return False
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(0.25, self._on_timer)
        return True

    def _on_timer(self) -> None:
        self._timer = None
        self._dispatch()

    def _send(self, routed: RoutedRequest, worker: WorkerClient, tokens: int) -> None:
        routed.attempt = attempt = Attempt(worker, next(self._attempt_ids))
        routed.waited = time.monotonic() - routed.arrival
        request = replace(routed.request, id=attempt.id, generated=routed.generated)
        if routed.kv_source:
            request = replace(request, kv_handle=routed.kv_source[1])
            if self._settings.pd_disaggregation.log_verbose:
                ends = (routed.kv_source[0].worker.address, worker.address)
                log.info(
                    "request %d: %d tokens go from %s to %s", routed.request.id, tokens - 1, *ends
                )
        elif worker.role == "prefill" and request.max_tokens > len(routed.generated) + 1:
            request = replace(request, max_tokens=len(routed.generated) + 1, keeps_kv=True)
        self._by_attempt[attempt.id], worker.running[attempt.id] = routed, tokens
        worker.send(Submit([request]))

    def _on_output(self, worker: WorkerClient, output: Output) -> None:
        if not (routed := self._by_attempt.get(output.id)):  # an Abort is on its way
            return
        if output.retryable:
            self._retry(routed, output.error)
            self._dispatch()
            return
        routed.generated += output.tokens
        if output.queued is not None:
            output.queued += routed.waited
        self._release_kv(routed)
        if worker.role != "prefill":
            routed.failures = 0
        if kv_handle := output.kv_handle:
            addresses = [
                (worker.host if h in WILDCARDS else h, port) for h, port in kv_handle.addresses
            ]
            routed.kv_source = (self._end_attempt(routed), replace(kv_handle, addresses=addresses))
            self._enqueue(routed)
        elif output.finish:
            self._end_attempt(self._requests.pop(routed.request.id))
        self._deliver(replace(output, id=routed.request.id, kv_handle=None))
        if output.finish or output.kv_handle:
            self._dispatch()

    def _on_change(self, worker: WorkerClient) -> None:
        if not worker.healthy:
            self._balancers[worker.role].forget(worker)
            for routed in list(self._requests.values()):
                if worker in (
                    routed.attempt and routed.attempt.worker,
                    routed.kv_source and routed.kv_source[0].worker,
                ):
                    self._retry(routed, f"The {worker.role} worker at {worker.address} was lost.")
        self._dispatch()

    def _retry(self, routed: RoutedRequest, error: str) -> None:
        routed.failures, routed.last_error = routed.failures + 1, error
        if routed.failures == _MAX_FAILURES:
            self._fail(routed, f"The request failed {_MAX_FAILURES} times.")
        else:
            log.info(
                "request %d resumes from token %d. %s",
                routed.request.id,
                len(routed.generated),
                error,
            )
            self._withdraw(routed)
            self._enqueue(routed)

    def _fail(self, routed: RoutedRequest, reason: str) -> None:
        self._withdraw(self._requests.pop(routed.request.id))
        error = f"{reason} {routed.last_error}".strip()
        self._deliver(Output(id=routed.request.id, finish="error", error=error))

    def _withdraw(self, routed: RoutedRequest) -> None:
        """Takes it from its queue or its worker, and frees any KV cache that is held for it."""
        if routed.attempt:
            worker, attempt_id = self._end_attempt(routed)
            worker.send(Abort([attempt_id]))
        else:
            self._waiting[self._role(routed)].remove(routed)
        self._release_kv(routed)

    def _end_attempt(self, routed: RoutedRequest) -> Attempt:
        attempt, routed.attempt = routed.attempt, None
        assert attempt
        del self._by_attempt[attempt.id], attempt.worker.running[attempt.id]
        return attempt

    def _release_kv(self, routed: RoutedRequest) -> None:
        if routed.kv_source:
            (worker, attempt_id), _ = routed.kv_source
            worker.send(Abort([attempt_id]))
            routed.kv_source = None


def _fits_context(worker: WorkerClient, request: Request) -> bool:
    """A worker that joined late may have a shorter context than the router admits."""
    assert worker.welcome
    return len(request.prompt) + request.max_tokens <= worker.welcome.ready.max_seq_len


def _has_room(worker: WorkerClient, tokens: int) -> bool:
    """An idle prefill worker takes any prompt, even one beyond its max_total_tokens."""
    limits, running = worker.spec, worker.running
    if not (running and isinstance(limits, PrefillWorker)):
        return True
    return (
        len(running) < limits.max_batch_size
        and sum(running.values()) + tokens <= limits.max_total_tokens
    )
