"""The router's choices, with workers that are only records."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from chitu.cluster.pool import WorkerClient
from chitu.cluster.router import LoadBalancer, Prefix, Router
from chitu.config.compose import compose_config
from chitu.config.schema import Address
from chitu.protocol.messages import (
    WIRE_VERSION,
    Abort,
    KVHandle,
    Output,
    Outputs,
    Ready,
    Request,
    Submit,
    Welcome,
)

READY = Ready(max_seq_len=999, vocab_size=9, device="", isa="", attention="", cache_tokens=256)


class FakeWorker:
    welcome = SimpleNamespace(ready=READY)

    def __init__(self, busy=0):
        self.running = dict.fromkeys(range(busy))


@pytest.mark.parametrize(
    ("algorithm", "shares"),
    [
        ("round_robin", [200, 200, 200]),
        ("random", [200, 200, 200]),
        ("shortest_queue", [0, 600, 0]),
        ("power_of_two_choices", [0, 400, 200]),
    ],
)
def test_shares(algorithm, shares):
    balancer, workers = LoadBalancer(algorithm, 0), [FakeWorker(9), FakeWorker(1), FakeWorker(2)]
    chosen = Counter(balancer.choose(workers, Prefix([], ("a",))) for _ in range(600))
    assert [chosen[worker] for worker in workers] == pytest.approx(shares, rel=0.15)


def test_cache_aware_follows_a_prefix_while_it_is_cached_and_its_worker_has_room():
    balancer, workers = LoadBalancer("cache_aware", 0), [FakeWorker(), FakeWorker()]

    def choose(prefix, *tail):
        tokens = [0] * 16 + [prefix] * 96 + list(tail)
        return workers.index(balancer.choose(workers, Prefix(tokens, ("a",))))

    assert [choose(1), choose(2), choose(2, 7), choose(1, 8), choose(1)] == [0, 1, 1, 0, 0]
    workers[0].running = dict.fromkeys(range(5))
    assert choose(1) == 1  # far busier
    workers[0].running = {}
    assert [choose(prefix) for prefix in (3, 4, 5, 6)] == [0, 1, 0, 1]  # these push 2 out
    assert choose(2) == 0


def test_cache_aware_keeps_owners_and_salts_apart():
    balancer, workers = LoadBalancer("cache_aware", 0), [FakeWorker(), FakeWorker()]

    def choose(*extra_keys):
        return workers.index(balancer.choose(workers, Prefix([1] * 64, extra_keys)))

    assert [choose("a"), choose("a"), choose("b"), choose("b")] == [0, 0, 1, 1]
    assert [choose("b", "salt"), choose("b", "salt")] == [0, 0]
    for worker in workers:
        balancer.forget(worker, "b")
    assert [choose("a"), choose("b"), choose("b", "salt")] == [0, 1, 0]
    balancer.forget(workers[0], "b")
    assert choose("b", "salt") == 1


def with_router(test, *overrides):
    """A prefill and two decode workers, and the commands that each was sent."""

    async def run():
        lists = [
            "prefill_schedulers=[{host:127.0.0.1,port:1,max_batch_size:2,max_total_tokens:10}]"
        ]
        lists += ["decode_schedulers=[{host:127.0.0.1,port:2},{host:127.0.0.1,port:3}]"]
        own = ["is_router=true", "token_port=0", "stats_port=0", "pd_disaggregation.enabled=true"]
        router = Router(compose_config(f"dp_config.router.{e}" for e in (*lists, *own, *overrides)))
        for number, worker in enumerate(router.pool.workers, 1):
            worker.session, worker.sent = number, []
            worker.send = worker.sent.append
            router.pool._on_tokens(Welcome(number, WIRE_VERSION, 0, True, 4, READY))
        try:
            test(router, *router.pool.workers)
        finally:
            router.close()

    asyncio.run(run())


@pytest.mark.parametrize("host", ["localhost", "LocalHost", "127.1"])
def test_workers_on_localhost_keep_the_routers_ports_on_loopback(host):
    def check(router, *_):
        ends = [reader.socket.last_endpoint for reader in router.pool._readers]
        assert [end.rpartition(b":")[0] for end in ends] == [b"tcp://127.0.0.1"] * 2

    with_router(check, f"decode_schedulers=[{{host:{host},port:2}}]")


def asked(number, length, **fields):
    return Request(id=number, prompt=[number] * length, max_tokens=5, **fields)


def finish_prefill(router, prefill, submit):
    attempt = submit.requests[0].id
    router._on_output(
        prefill, Output(id=attempt, tokens=[7], kv_handle=KVHandle(attempt, 1, [("0.0.0.0", 9)]))
    )


def test_a_prefill_workers_caps_hold_prompts_back_in_order_of_priority():
    def test(router, prefill, *_):
        requests = [asked(1, 3), asked(2, 3), asked(3, 1), asked(4, 30), asked(5, 9, priority=2)]
        for each in requests:
            router.submit([each], lambda _: None)
        seen = []
        for submit in prefill.sent:
            seen.append((submit.requests[0].prompt[0], len(prefill.running)))
            finish_prefill(router, prefill, submit)
        assert seen == [(1, 2), (2, 1), (5, 2), (3, 1), (4, 1)]

    with_router(test)


def test_decode_has_its_own_algorithm_and_the_kv_cache_is_freed_once_fetched():
    def test(router, prefill, first, second):
        first.running = dict.fromkeys(range(9), 1)
        router.submit([asked(1, 3)], lambda _: None)
        finish_prefill(router, prefill, prefill.sent[0])
        [request] = first.sent[0].requests
        assert (request.generated, request.kv_handle.addresses) == ([7], [("127.0.0.1", 9)])
        router._on_output(first, Output(id=request.id, tokens=[8]))
        assert prefill.sent[1:] == [Abort([request.kv_handle.request_id])] and not second.sent

    with_router(test, "load_balancer_algorithm=shortest_queue", "decode_algorithm=round_robin")


def test_a_transfer_that_keeps_failing_becomes_an_error():
    def test(router, prefill, *decoders):
        outputs = []
        router.submit([asked(1, 3)], outputs.append)
        while not (outputs and outputs[-1].finish):
            finish_prefill(
                router, prefill, [each for each in prefill.sent if type(each) is Submit][-1]
            )
            [(worker, attempt)] = [
                (worker, attempt) for worker in decoders for attempt in worker.running
            ]
            router._on_output(
                worker, Output(id=attempt, finish="error", error="No route.", retryable=True)
            )
        assert outputs[-1].error == "The request failed 4 times. No route."

    with_router(test)


def test_a_worker_that_cannot_be_reached_is_tried_again(monkeypatch):
    def unreachable(*_):
        raise OSError("no route")

    async def first_two_errors():
        errors, worker = (
            asyncio.Queue(),
            WorkerClient("replica", Address(host="127.0.0.1", port=1), 1),
        )
        task = asyncio.create_task(
            worker.stay_connected(None, (0, 0), lambda _, error: errors.put_nowait(error))
        )
        found = [await asyncio.wait_for(errors.get(), 60) for _ in range(2)]
        task.cancel()
        return found

    monkeypatch.setattr("chitu.cluster.pool.address_towards", unreachable)
    assert asyncio.run(first_two_errors()) == ["it can't be reached (no route)"] * 2


def test_a_gap_in_the_tokens_or_another_wire_version_ends_a_session():
    def test(router, prefill, first, _):
        router.pool._on_tokens(Outputs(first.session, 1, []))
        router.pool._on_tokens(Welcome(prefill.session, WIRE_VERSION + 1, 0, True, 4, READY))
        assert not first.healthy and not prefill.healthy
        assert "wire version" in router.pool.mismatch

    with_router(test)
