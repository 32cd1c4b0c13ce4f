"""Ways of choosing a worker for a request."""

import random
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from itertools import count, takewhile
from typing import NamedTuple

from chitu.cluster.remote import Remote
from chitu.config.schema import Balancing
from chitu.protocol.page_keys import page_keys, root_key

SLACK = 4  # requests by which a worker may lead twice the least busy one's, and keep its prefixes


class Prefix(NamedTuple):
    """What decides the pages that a request could reuse."""

    tokens: list[int]
    extra_keys: tuple[str, ...]


class Chooser:
    """It goes by what the router itself has sent, which no report could be more up to date on."""

    def __init__(self, algorithm: Balancing, seed: int) -> None:
        self._choose: Callable[[Sequence[Remote], Prefix], Remote] = getattr(self, f"_{algorithm}")
        self._rng, self._turns = random.Random(seed), count(1)
        self._last_turn: defaultdict[Remote, int] = defaultdict(int)
        # The pages that each worker is likely to have, by key and with their owner, stalest first.
        self._prefixes: defaultdict[Remote, OrderedDict[bytes, str]] = defaultdict(OrderedDict)

    def choose(self, workers: Sequence[Remote], prefix: Prefix) -> Remote:
        worker = self._choose(workers, prefix)
        self._last_turn[worker] = next(self._turns)
        return worker

    def forget(self, worker: Remote, owner: str | None = None) -> None:
        """Its cache has nothing of this owner's, or nothing at all."""
        known = self._prefixes.pop(worker, OrderedDict())
        if owner:
            self._prefixes[worker].update(each for each in known.items() if each[1] != owner)

    def _random(self, workers: Sequence[Remote], _: Prefix) -> Remote:
        return self._rng.choice(workers)

    def _round_robin(self, workers: Sequence[Remote], _: Prefix) -> Remote:
        return min(workers, key=self._last_turn.__getitem__)

    def _shortest_queue(self, workers: Sequence[Remote], _: Prefix) -> Remote:
        return min(workers, key=lambda worker: (len(worker.legs), self._last_turn[worker]))

    def _power_of_two_choices(self, workers: Sequence[Remote], prefix: Prefix) -> Remote:
        return self._shortest_queue(self._rng.sample(workers, min(2, len(workers))), prefix)

    def _cache_aware(self, workers: Sequence[Remote], prefix: Prefix) -> Remote:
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
