"""A prefill and a decode engine inside the test's own process."""

from contextlib import ExitStack
from itertools import count

from msgspec.structs import replace

from support.cluster import PD
from support.engine import LocalEngine, join, nothing_yet

WORKER = {"dp_config.enabled": True, f"{PD}.enabled": True}


class Pair(ExitStack):
    """It plays the router."""

    def __init__(self, model, prefill=None, decode=None, **both):
        super().__init__()
        self.prefill, self.decode = (
            self.enter_context(LocalEngine(model, **WORKER | both | (own or {})))
            for own in (prefill, decode)
        )
        self._ids = count(1000)

    def run_prefill(self, asked):
        """The first token, with its KV handle."""
        engine = self.prefill.engine
        engine.scheduler.add(replace(asked, id=next(self._ids), max_tokens=1, keeps_kv=True), 0)
        while not (outputs := engine.step()):
            pass
        return outputs[0]

    def release(self, *firsts):
        for first in firsts:
            self.prefill.engine.scheduler.remove(first.id)
        self.prefill.run()

    def run(self, *requests):
        firsts = list(map(self.run_prefill, requests))
        rests = self.decode.run(*map(continued, requests, firsts))
        self.release(*firsts)
        assert self.prefill.load.cache_usage == self.decode.load.cache_usage == 0
        wholes = [nothing_yet() for _ in requests]
        for whole, first, rest in zip(wholes, firsts, rests, strict=True):
            join(whole, first)
            join(whole, rest)
        return wholes


def continued(asked, first):
    return replace(asked, generated=list(first.tokens), kv_handle=first.kv_handle)
