"""Ways of choosing a worker for a request."""

import random
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, count, takewhile

from chitu.cluster.remote import Remote
from chitu.config.schema import Balancing

BLOCK = 16  # tokens, in which prefixes are compared
SLACK = 4  # requests by which a worker may lead twice the least busy one's, and keep its prefixes


class Chooser:
    """It goes by what the router itself has sent, which no report could be more up to date on."""

    def __init__(self, algorithm: Balancing, seed: int) -> None:
        self._choose: Callable[[Sequence[Remote], list[int]], Remote] = getattr(
            self, f"_{algorithm}"
        )
        self._rng, self._turns = random.Random(seed), count(1)
        self._last_turn: defaultdict[Remote, int] = defaultdict(int)
        # Hashes of the prefixes that each worker is likely to have cached, the stalest first.
        self._prefixes: defaultdict[Remote, OrderedDict[int, None]] = defaultdict(OrderedDict)

    def choose(self, workers: Sequence[Remote], tokens: list[int]) -> Remote:
        worker = self._choose(workers, tokens)
        self._last_turn[worker] = next(self._turns)
        return worker

    def forget(self, worker: Remote) -> None:
        """Its cache is empty."""
        self._prefixes.pop(worker, None)

    def _random(self, workers: Sequence[Remote], _: list[int]) -> Remote:
        return self._rng.choice(workers)

    def _round_robin(self, workers: Sequence[Remote], _: list[int]) -> Remote:
        return min(workers, key=self._last_turn.__getitem__)

    def _shortest_queue(self, workers: Sequence[Remote], _: list[int]) -> Remote:
        return min(workers, key=lambda worker: (len(worker.legs), self._last_turn[worker]))

    def _power_of_two_choices(self, workers: Sequence[Remote], tokens: list[int]) -> Remote:
        return self._shortest_queue(self._rng.sample(workers, min(2, len(workers))), tokens)

    def _cache_aware(self, workers: Sequence[Remote], tokens: list[int]) -> Remote:
        blocks = [tuple(tokens[i - BLOCK : i]) for i in range(BLOCK, len(tokens) + 1, BLOCK)]
        keys = list(accumulate(blocks, lambda key, block: hash((key, block)), initial=0))[1:]
        most = 2 * min(len(worker.legs) for worker in workers) + SLACK
        hits = {
            worker: len(list(takewhile(self._prefixes[worker].__contains__, keys)))
            for worker in workers
            if len(worker.legs) <= most
        }
        # A short hit is only a chat template, and would draw every request to one worker.
        enough = max(hits.values()) if 4 * max(hits.values()) >= len(keys) else 0
        worker = self._shortest_queue([each for each in hits if hits[each] >= enough], tokens)
        known = self._prefixes[worker]
        for key in reversed(keys):  # a prefix outlives what follows it, as in the worker's cache
            known[key] = None
            known.move_to_end(key)
        assert worker.welcome
        while len(known) > worker.welcome.ready.cache_tokens // BLOCK:
            known.popitem(last=False)
        return worker
