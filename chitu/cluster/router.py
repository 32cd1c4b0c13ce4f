"""Sends each request to a worker, or to two in turn, and takes it elsewhere when one is lost.

It holds every request's tokens, and sampling depends on nothing else, so any worker can go on."""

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

from chitu.checkpoint.architecture import architecture_at_hand, describe
from chitu.cluster.workers import WorkerClient, WorkerPool, total
from chitu.config.rules import Role
from chitu.config.schema import Balancing, Config, PrefillWorker
from chitu.errors import ChituError
from chitu.frontend.backend import Backend
from chitu.frontend.errors import UnavailableError
from chitu.protocol.cache import page_keys, root_key
from chitu.protocol.messages import (
    Abort,
    Flush,
    KVHandle,
    Load,
    Output,
    Ready,
    Request,
    Submit,
    Vocabulary,
)
from chitu.utils.sockets import WILDCARDS

# MERGED chitu.cluster.balancing
# Ways of choosing a worker for a request.

SLACK = 4  # requests by which a worker may lead twice the least busy one's, and keep its prefixes


class Prefix(NamedTuple):
    """What decides the pages that a request could reuse."""

    tokens: list[int]
    extra_keys: tuple[str, ...]


class Chooser:
    """It goes by what the router itself has sent, which no report could be more up to date on."""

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
        """Its cache has nothing of this owner's, or nothing at all."""
        known = self._prefixes.pop(worker, OrderedDict())
        if owner:
            self._prefixes[worker].update(each for each in known.items() if each[1] != owner)

    def _random(self, workers: Sequence[WorkerClient], _: Prefix) -> WorkerClient:
        return self._rng.choice(workers)

    def _round_robin(self, workers: Sequence[WorkerClient], _: Prefix) -> WorkerClient:
        return min(workers, key=self._last_turn.__getitem__)

    def _shortest_queue(self, workers: Sequence[WorkerClient], _: Prefix) -> WorkerClient:
        return min(workers, key=lambda worker: (len(worker.legs), self._last_turn[worker]))

    def _power_of_two_choices(
        self, workers: Sequence[WorkerClient], prefix: Prefix
    ) -> WorkerClient:
        return self._shortest_queue(self._rng.sample(workers, min(2, len(workers))), prefix)

    def _cache_aware(self, workers: Sequence[WorkerClient], prefix: Prefix) -> WorkerClient:
        assert workers[0].welcome
        ready, root = workers[0].welcome.ready, root_key(prefix.extra_keys)
        keys = list(page_keys(root, prefix.tokens, ready.page_size, ready.lookahead))
        most = 2 * min(len(worker.legs) for worker in workers) + SLACK
        hits = {
            worker: len(list(takewhile(self._prefixes[worker].__contains__, keys)))
            for worker in workers
            if len(worker.legs) <= most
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


# MERGED chitu.cluster.router
# Sends each request to a worker, or to two in turn, and takes it elsewhere when one is lost.
#
# It holds every request's tokens, and sampling depends on nothing else, so any worker can go on.

log = logging.getLogger(__name__)

TRIES = 4  # with no token gained; a request may be what kills its workers


class Attempt(NamedTuple):
    """A request on one worker, under an id of its own."""

    worker: WorkerClient
    id: int


@dataclass(eq=False)
class RoutedRequest:
    request: Request
    generated: list[int] = field(default_factory=list)
    leg: Attempt | None = None  # None while it waits for a worker
    kept: tuple[Attempt, KVHandle] | None = (
        None  # by a prefill worker, until a decode worker has it
    )
    arrival: float = field(default_factory=time.monotonic)
    waited: float = 0.0  # for a worker to take it
    failures: int = 0
    fault: str = ""
    stranded: float | None = None  # since when no worker could have taken it


class Router(Backend):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config, self._settings = config, config.dp_config.router
        self.fleet = WorkerPool(config.dp_config, self._on_output, self._on_change)
        first, seed = self._settings.load_balancer_algorithm, config.infer.fixed_seed
        self._choosers = {
            role: Chooser(
                self._settings.decode_algorithm or first if role == "decode" else first, seed
            )
            for role in self.fleet.roles
        }
        self._trips: dict[int, RoutedRequest] = {}  # by the request's id
        self._by_leg: dict[int, RoutedRequest] = {}
        self._waiting: dict[Role, list[RoutedRequest]] = {role: [] for role in self.fleet.roles}
        self._leg_ids = count(secrets.randbits(62))  # a worker may have met another router before
        self._timer: asyncio.TimerHandle | None = None

    @property
    def load(self) -> Load:
        workers, own = self.fleet.workers, Load(waiting=sum(map(len, self._waiting.values())))
        whole = total([own, *(worker.load for worker in workers)])
        return replace(whole, cache_usage=whole.cache_usage / len(workers))

    @property
    def slots(self) -> int:
        decoding = self.fleet.healthy(self.fleet.roles[-1])
        return max(sum(worker.welcome.slots for worker in decoding if worker.welcome), 1)

    async def wait_until_fits(self) -> None:
        """That is each worker's own concern."""

    async def wait_until_ready(self, vocabulary: Vocabulary) -> Ready:
        """For every worker; or with one for each role, no longer than its patience for the rest."""
        fleet, deadline = self.fleet, float("inf")
        fleet.call(describe(await asyncio.to_thread(architecture_at_hand, self._config)))
        while not all(worker.healthy for worker in fleet.workers) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
            super().check_alive()
            if fleet.mismatch:
                raise ChituError(fleet.mismatch)
            usable = all(map(fleet.healthy, fleet.roles))
            deadline = (
                min(deadline, time.monotonic() + self._settings.patience)
                if usable
                else float("inf")
            )
        readies = [worker.welcome.ready for worker in fleet.workers if worker.welcome]
        least = min(readies, key=lambda ready: ready.max_seq_len)
        return replace(
            readies[-1], max_seq_len=least.max_seq_len, context_reason=least.context_reason
        )

    def check_alive(self) -> None:
        super().check_alive()
        for role in self.fleet.roles:
            if not self.fleet.healthy(role):
                raise UnavailableError(f"No {role} worker is healthy: see /workers.")

    def flush(self, owner: str) -> None:
        self.check_alive()
        for worker in self.fleet.workers:
            worker.order(Flush(owner))
            self._choosers[worker.role].forget(worker, owner)

    def _start(self, requests: list[Request]) -> None:
        for request in requests:
            self._trips[request.id] = trip = RoutedRequest(request)
            self._enqueue(trip)
        self._dispatch()

    def _stop(self, ids: list[int]) -> None:
        for request_id in ids:
            self._withdraw(self._trips.pop(request_id))
        self._dispatch()

    def _disconnect(self) -> None:
        for trip in self._trips.values():
            self._withdraw(trip)
        self._trips.clear()
        self.fleet.close()

    def _role(self, trip: RoutedRequest) -> Role:
        return "decode" if trip.kept else self.fleet.roles[0]

    def _enqueue(self, trip: RoutedRequest) -> None:
        waiting = self._waiting[self._role(trip)]
        insort(waiting, trip, key=lambda each: (-each.request.priority, each.request.id))

    def _dispatch(self) -> None:
        """Sends what can be sent, and ends what has waited too long for a worker to exist."""
        for role, waiting in self._waiting.items():
            workers, position = self.fleet.healthy(role), 0
            while position < len(waiting):
                trip = waiting[position]
                able = [worker for worker in workers if _holds(worker, trip.request)]
                if not able:
                    position += self._keep_waiting(trip, role)
                    continue
                trip.stranded, tokens = None, trip.request.prompt + trip.generated
                if not (free := [worker for worker in able if _has_room(worker, len(tokens))]):
                    break
                del waiting[position]
                prefix = Prefix(tokens, trip.request.extra_keys)
                self._send(trip, self._choosers[role].choose(free, prefix), len(tokens))

    def _keep_waiting(self, trip: RoutedRequest, role: Role) -> bool:
        now, patience = time.monotonic(), self._settings.patience
        trip.stranded = trip.stranded or now
        if now - trip.stranded >= patience:
            self._fail(trip, f"No {role} worker could take the request for {patience:g} s.")
            return False
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(0.25, self._on_timer)
        return True

    def _on_timer(self) -> None:
        self._timer = None
        self._dispatch()

    def _send(self, trip: RoutedRequest, worker: WorkerClient, tokens: int) -> None:
        trip.leg = leg = Attempt(worker, next(self._leg_ids))
        trip.waited = time.monotonic() - trip.arrival
        request = replace(trip.request, id=leg.id, generated=trip.generated)
        if trip.kept:
            request = replace(request, kv_handle=trip.kept[1])
            if self._settings.pd_disaggregation.log_verbose:
                ends = (trip.kept[0].worker.address, worker.address)
                log.info(
                    "request %d: %d tokens go from %s to %s", trip.request.id, tokens - 1, *ends
                )
        elif worker.role == "prefill" and request.max_tokens > len(trip.generated) + 1:
            request = replace(request, max_tokens=len(trip.generated) + 1, keeps_kv=True)
        self._by_leg[leg.id], worker.legs[leg.id] = trip, tokens
        worker.order(Submit([request]))

    def _on_output(self, worker: WorkerClient, output: Output) -> None:
        if not (trip := self._by_leg.get(output.id)):  # an Abort is on its way
            return
        if output.blameless:
            self._retry(trip, output.error)
            self._dispatch()
            return
        trip.generated += output.tokens
        if output.queued is not None:
            output.queued += trip.waited
        self._release_parcel(trip)
        if worker.role != "prefill":
            trip.failures = 0
        if kv_handle := output.kv_handle:
            holders = [
                (worker.host if h in WILDCARDS else h, port) for h, port in kv_handle.holders
            ]
            trip.kept = (self._leave(trip), replace(kv_handle, holders=holders))
            self._enqueue(trip)
        elif output.finish:
            self._leave(self._trips.pop(trip.request.id))
        self._deliver(replace(output, id=trip.request.id, kv_handle=None))
        if output.finish or output.kv_handle:
            self._dispatch()

    def _on_change(self, worker: WorkerClient) -> None:
        if not worker.healthy:
            self._choosers[worker.role].forget(worker)
            for trip in list(self._trips.values()):
                if worker in (trip.leg and trip.leg.worker, trip.kept and trip.kept[0].worker):
                    self._retry(trip, f"The {worker.role} worker at {worker.address} was lost.")
        self._dispatch()

    def _retry(self, trip: RoutedRequest, fault: str) -> None:
        trip.failures, trip.fault = trip.failures + 1, fault
        if trip.failures == TRIES:
            self._fail(trip, f"The request failed {TRIES} times.")
        else:
            log.info(
                "request %d goes on from token %d. %s", trip.request.id, len(trip.generated), fault
            )
            self._withdraw(trip)
            self._enqueue(trip)

    def _fail(self, trip: RoutedRequest, reason: str) -> None:
        self._withdraw(self._trips.pop(trip.request.id))
        error = f"{reason} {trip.fault}".strip()
        self._deliver(Output(id=trip.request.id, finish="error", error=error))

    def _withdraw(self, trip: RoutedRequest) -> None:
        """From its queue or its worker, and from the one that keeps its parcel."""
        if trip.leg:
            worker, leg_id = self._leave(trip)
            worker.order(Abort([leg_id]))
        else:
            self._waiting[self._role(trip)].remove(trip)
        self._release_parcel(trip)

    def _leave(self, trip: RoutedRequest) -> Attempt:
        leg, trip.leg = trip.leg, None
        assert leg
        del self._by_leg[leg.id], leg.worker.legs[leg.id]
        return leg

    def _release_parcel(self, trip: RoutedRequest) -> None:
        if trip.kept:
            (worker, leg_id), _ = trip.kept
            worker.order(Abort([leg_id]))
            trip.kept = None


def _holds(worker: WorkerClient, request: Request) -> bool:
    """One that joined late may have less room than the router admits."""
    assert worker.welcome
    return len(request.prompt) + request.max_tokens <= worker.welcome.ready.max_seq_len


def _has_room(worker: WorkerClient, tokens: int) -> bool:
    """A prompt beyond a prefill worker's cap goes alone."""
    caps, legs = worker.where, worker.legs
    if not (legs and isinstance(caps, PrefillWorker)):
        return True
    return len(legs) < caps.max_batch_size and sum(legs.values()) + tokens <= caps.max_total_tokens
