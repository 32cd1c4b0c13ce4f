"""Sends each request to a worker, or to two in turn, and takes it elsewhere when one is lost.

It holds every request's tokens, and sampling depends on nothing else, so any worker can go on.
"""

import asyncio
import logging
import secrets
import time
from bisect import insort
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from chitu.client.backend import Backend
from chitu.client.errors import UnavailableError
from chitu.cluster.balancing import Chooser, Prefix
from chitu.cluster.fleet import Fleet
from chitu.cluster.remote import Remote, total
from chitu.config.architecture import architecture_at_hand, describe
from chitu.config.roles import Role
from chitu.config.schema import Config, PrefillWorker
from chitu.errors import ChituError
from chitu.protocol.messages import (
    Abort,
    Flush,
    Load,
    Output,
    Parcel,
    Ready,
    Request,
    Submit,
    Vocabulary,
)
from chitu.sockets import WILDCARDS

log = logging.getLogger(__name__)

TRIES = 4  # with no token gained; a request may be what kills its workers


class Leg(NamedTuple):
    """A request on one worker, under an id of its own."""

    worker: Remote
    id: int


@dataclass(eq=False)
class Trip:
    request: Request
    generated: list[int] = field(default_factory=list)
    leg: Leg | None = None  # None while it waits for a worker
    kept: tuple[Leg, Parcel] | None = None  # by a prefill worker, until a decode worker has it
    arrival: float = field(default_factory=time.monotonic)
    waited: float = 0.0  # for a worker to take it
    failures: int = 0
    fault: str = ""
    stranded: float | None = None  # since when no worker could have taken it


class Router(Backend):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config, self._settings = config, config.dp_config.router
        self.fleet = Fleet(config.dp_config, self._on_output, self._on_change)
        first, seed = self._settings.load_balancer_algorithm, config.infer.fixed_seed
        self._choosers = {
            role: Chooser(
                self._settings.decode_algorithm or first if role == "decode" else first, seed
            )
            for role in self.fleet.roles
        }
        self._trips: dict[int, Trip] = {}  # by the request's id
        self._by_leg: dict[int, Trip] = {}
        self._waiting: dict[Role, list[Trip]] = {role: [] for role in self.fleet.roles}
        self._leg_ids = count(secrets.randbits(62))  # a worker may have met another router before
        self._timer: asyncio.TimerHandle | None = None

    @property
    def load(self) -> Load:
        workers, own = self.fleet.workers, Load(waiting=sum(map(len, self._waiting.values())))
        whole = total([own, *(worker.load for worker in workers)])
        return replace(whole, cache_usage=whole.cache_usage / len(workers))

    @property
    def seats(self) -> int:
        decoding = self.fleet.healthy(self.fleet.roles[-1])
        return max(sum(worker.welcome.seats for worker in decoding if worker.welcome), 1)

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
            self._trips[request.id] = trip = Trip(request)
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

    def _role(self, trip: Trip) -> Role:
        return "decode" if trip.kept else self.fleet.roles[0]

    def _enqueue(self, trip: Trip) -> None:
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

    def _keep_waiting(self, trip: Trip, role: Role) -> bool:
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

    def _send(self, trip: Trip, worker: Remote, tokens: int) -> None:
        trip.leg = leg = Leg(worker, next(self._leg_ids))
        trip.waited = time.monotonic() - trip.arrival
        request = replace(trip.request, id=leg.id, generated=trip.generated)
        if trip.kept:
            request = replace(request, parcel=trip.kept[1])
            if self._settings.pd_disaggregation.log_verbose:
                ends = (trip.kept[0].worker.address, worker.address)
                log.info(
                    "request %d: %d tokens go from %s to %s", trip.request.id, tokens - 1, *ends
                )
        elif worker.role == "prefill" and request.max_tokens > len(trip.generated) + 1:
            request = replace(request, max_tokens=len(trip.generated) + 1, leaves_parcel=True)
        self._by_leg[leg.id], worker.legs[leg.id] = trip, tokens
        worker.order(Submit([request]))

    def _on_output(self, worker: Remote, output: Output) -> None:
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
        if parcel := output.parcel:
            holders = [(worker.host if h in WILDCARDS else h, port) for h, port in parcel.holders]
            trip.kept = (self._leave(trip), replace(parcel, holders=holders))
            self._enqueue(trip)
        elif output.finish:
            self._leave(self._trips.pop(trip.request.id))
        self._deliver(replace(output, id=trip.request.id, parcel=None))
        if output.finish or output.parcel:
            self._dispatch()

    def _on_change(self, worker: Remote) -> None:
        if not worker.healthy:
            self._choosers[worker.role].forget(worker)
            for trip in list(self._trips.values()):
                if worker in (trip.leg and trip.leg.worker, trip.kept and trip.kept[0].worker):
                    self._retry(trip, f"The {worker.role} worker at {worker.address} was lost.")
        self._dispatch()

    def _retry(self, trip: Trip, fault: str) -> None:
        trip.failures, trip.fault = trip.failures + 1, fault
        if trip.failures == TRIES:
            self._fail(trip, f"The request failed {TRIES} times.")
        else:
            log.info(
                "request %d goes on from token %d. %s", trip.request.id, len(trip.generated), fault
            )
            self._withdraw(trip)
            self._enqueue(trip)

    def _fail(self, trip: Trip, reason: str) -> None:
        self._withdraw(self._trips.pop(trip.request.id))
        error = f"{reason} {trip.fault}".strip()
        self._deliver(Output(id=trip.request.id, finish="error", error=error))

    def _withdraw(self, trip: Trip) -> None:
        """From its queue or its worker, and from the one that keeps its parcel."""
        if trip.leg:
            worker, leg_id = self._leave(trip)
            worker.order(Abort([leg_id]))
        else:
            self._waiting[self._role(trip)].remove(trip)
        self._release_parcel(trip)

    def _leave(self, trip: Trip) -> Leg:
        leg, trip.leg = trip.leg, None
        assert leg
        del self._by_leg[leg.id], leg.worker.legs[leg.id]
        return leg

    def _release_parcel(self, trip: Trip) -> None:
        if trip.kept:
            (worker, leg_id), _ = trip.kept
            worker.order(Abort([leg_id]))
            trip.kept = None


def _holds(worker: Remote, request: Request) -> bool:
    """One that joined late may have less room than the router admits."""
    assert worker.welcome
    return len(request.prompt) + request.max_tokens <= worker.welcome.ready.max_seq_len


def _has_room(worker: Remote, tokens: int) -> bool:
    """A prompt beyond a prefill worker's cap goes alone."""
    caps, legs = worker.where, worker.legs
    if not (legs and isinstance(caps, PrefillWorker)):
        return True
    return len(legs) < caps.max_batch_size and sum(legs.values()) + tokens <= caps.max_total_tokens
