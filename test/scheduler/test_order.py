"""Who goes first, and that everybody goes."""

from itertools import count

import pytest

from chitu.config.schema import InferConfig
from chitu.errors import ChituError
from chitu.protocol.messages import Request
from chitu.scheduler.budget import AUTO_CHUNK_SECONDS, MIN_AUTO_CHUNK, TokenBudget
from support.hashing import build


class Sim:
    """A second passes with each step."""

    def __init__(self, **settings):
        self.scheduler, self.cache, self.runner = build(**{"page_size": 4} | settings)
        self.now, self.ids, self.finished, self.computed = 0.0, count(), [], 0

    def add(self, prompt, max_tokens=1, priority=1):
        prompt = [next(self.ids) + 100] * prompt if isinstance(prompt, int) else prompt
        request = Request(
            id=next(self.ids), prompt=prompt, max_tokens=max_tokens, priority=priority
        )
        self.scheduler.add(request, self.now)
        return request.id

    def step(self):
        step = self.scheduler.schedule(self.now)
        outputs = self.scheduler.update(self.runner.run(step))
        self.finished += [output.id for output in outputs if output.finish]
        self.computed += sum(step.counts)
        self.now += 1
        return outputs

    def drain(self):
        while not self.scheduler.idle:
            self.step()

    def order(self, ids):
        self.drain()
        return [ids.index(id_) for id_ in self.finished if id_ in ids]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("fcfs", [0, 1, 2, 3]),
        ("request_preset", [2, 3, 0, 1]),
        ("fcfs,request_preset", [0, 1, 2, 3]),
        ("request_preset, deadline", [3, 2, 1, 0]),
        ("deadline", [3, 1, 2, 0]),
        ("prefix_align", [0, 1, 2, 3]),
    ],
)
def test_chained_policies(policy, expected):
    sim = Sim(policy=policy, max_reqs=1)
    ids = [sim.add(n, priority=p) for n, p in [(90, 1), (20, 1), (70, 5), (10, 5)]]
    assert sim.order(ids) == expected


def test_a_long_queue_keeps_its_order():
    sim = Sim(policy="request_preset", max_reqs=50, max_wait=1e9)
    priorities = [number * 7919 % 101 for number in range(1000)]
    ids = [sim.add(2, priority=priority) for priority in priorities]
    while not sim.scheduler.idle:
        sim.step()
        sim.now = 0  # so that only the changes bring a new ranking
    assert sim.order(ids) == sorted(range(1000), key=lambda i: -priorities[i])


def test_prefix_align_batches_like_lengths():
    sim = Sim(policy="prefix_align", max_reqs=2)
    assert sim.order([sim.add(n) for n in (90, 20, 70, 17)]) == [0, 2, 1, 3]


def test_stride_weighs_priority_against_time():
    sim = Sim(policy="stride", max_reqs=1)
    ids = []
    for sim.now, priority in [(0, 1), (7, 2), (8, 9)]:
        ids.append(sim.add(5, priority=priority))
    sim.now = 10  # the scores are 10, 6 and 18
    assert sim.order(ids) == [2, 0, 1]


@pytest.mark.parametrize(("policy", "expected"), [("fcfs", [0, 1]), ("prefill_first", [1, 0])])
def test_prefill_first_puts_a_new_prompt_before_a_preempted_request(policy, expected):
    sim = Sim(policy=policy, num_blocks=8, conservativeness=0, max_wait=99)
    _, preempted = sim.add(12, 20), sim.add(12, 20)
    while not sim.scheduler.load().preemptions:
        sim.step()
    assert sim.order([preempted, sim.add(30)]) == expected


@pytest.mark.parametrize(
    ("policy", "expected"), [("lpm", [2, 1, 3, 0]), ("dfs-weight", [1, 3, 2, 0])]
)
def test_cache_aware_policies(policy, expected):
    sim = Sim(policy=policy, max_reqs=1)
    busy, deep = [1] * 8, [2] * 40
    sim.add(busy), sim.add(deep), sim.drain()
    ids = [sim.add(prompt) for prompt in ([3] * 9, [*busy, 5], [*deep, 5], [*busy, 6])]
    order = sim.order(ids)
    assert (order[0], order[-1]) == (expected[0], expected[-1])


def test_random_shuffles():
    sim = Sim(policy="random", max_reqs=1)
    order = sim.order([sim.add(3) for _ in range(12)])
    assert sorted(order) == list(range(12)) != order


def test_a_policy_from_another_package(tmp_path, monkeypatch):
    (tmp_path / "acme.py").write_text(
        "def shortest(seqs, now):\n    return [len(seq.request.prompt) for seq in seqs]\n"
    )
    (info := tmp_path / "acme-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[chitu.policies]\nshortest = acme:shortest\nbroken = acme:missing\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    sim = Sim(policy="shortest", max_reqs=1)
    assert sim.order([sim.add(n) for n in (9, 3, 6)]) == [1, 2, 0]
    with pytest.raises(ChituError, match=r"no policy 'shortes'.* fcfs, .* shortest"):
        Sim(policy="fcfs,shortes")
    with pytest.raises(ChituError, match=r"broken \(acme:missing\)"):
        Sim(policy="broken")


@pytest.mark.parametrize(
    "policy",
    ["request_preset", "prefill_first", "stride", "deadline", "prefix_align", "lpm", "dfs-weight"],
)
def test_a_stream_of_favourites_starves_nobody(policy):
    sim = Sim(policy=policy, max_reqs=2, max_wait=5, num_blocks=40, prefill_chunk_size=16)
    favourite = [1] * 9
    sim.add(favourite), sim.drain()
    victim = sim.add(150, 5, priority=-1)
    while victim not in sim.finished:
        for _ in range(2):
            sim.add(favourite, 3, priority=9)
        sim.step()
        assert sim.now < 60


@pytest.mark.parametrize("policy", ["request_preset", "lpm", "dfs-weight"])
def test_waiting_on_a_neglected_request_starves_nobody(policy):
    sim = Sim(policy=policy, max_reqs=8, max_wait=5, prefill_chunk_size=16)
    favourite = [1] * 40
    sim.add(favourite), sim.drain()
    twins = {sim.add([2] * 200, priority=-1) for _ in range(2)}
    while not twins <= set(sim.finished):
        sim.add(favourite + [sim.add(favourite) + 9] * 16, priority=9)
        sim.step()
        assert sim.now < 400


def test_priorities_still_count_when_everybody_is_overdue():
    sim = Sim(policy="request_preset", max_reqs=1, max_wait=1)
    crowd = [sim.add(3) for _ in range(20)]
    sim.now = 100
    assert sim.order([sim.add(3, priority=2), *crowd]).index(0) <= 1


def test_a_short_prompt_gets_past_a_long_one_and_nobody_stalls():
    sim = Sim(prefill_chunk_size=32)
    talker = sim.add(2, 99)
    long = sim.add(1000)
    sim.step(), sim.step()
    before, short = sim.computed, sim.add(40)
    for _ in range(4):
        assert talker in [output.id for output in sim.step()]
    assert sim.finished == [short] and long != short
    assert sim.computed - before == 4 * (32 + 1)


@pytest.mark.parametrize("cache_type", ["paged", "skew"])
def test_a_common_prefix_is_computed_once(cache_type):
    sim = Sim(prefill_chunk_size=32, cache_type=cache_type)
    for tail in range(8):
        sim.add([1] * 100 + [tail] * 3)
    sim.drain()
    assert sim.computed == 100 + 8 * 3
    assert sim.scheduler.load().cached_tokens == 7 * 100


def test_eviction_takes_the_least_recently_used_prefix_from_its_end():
    sim = Sim(num_blocks=9)

    def cached(token, length=17):
        sim.add([token] * length)
        return sim.step()[0].cached_tokens

    expected = [0, 0, 16, 0, 16, 8]
    assert [cached(1), cached(2), cached(1), cached(3, 9), cached(1), cached(2)] == expected


def test_a_window_gives_back_what_it_no_longer_sees():
    sim = Sim(windows=[8], prefill_chunk_size=8, num_blocks=5, max_seq_len=500)
    sim.add(300, 200)
    sim.drain()
    assert (sim.computed, sim.scheduler.load().preemptions) == (499, 0)


@pytest.mark.parametrize(("conservativeness", "preempts"), [(0, True), (1, False)])
def test_conservativeness(conservativeness, preempts):
    sim = Sim(num_blocks=30, conservativeness=conservativeness)
    for _ in range(6):
        sim.add(10, 40)
    sim.drain()
    assert (sim.scheduler.load().preemptions > 0) == preempts


@pytest.mark.parametrize(
    ("per_token", "settles"), [(1e-5, InferConfig().chunk), (2e-3, None), (1, MIN_AUTO_CHUNK)]
)
def test_the_automatic_chunk_follows_the_speed(per_token, settles):
    budget = TokenBudget(InferConfig(), 8192)
    for _ in range(10):
        tokens = budget.tokens(decoding=True)
        budget.observe(tokens, 0.02 + tokens * per_token)
        budget.observe(1, 0.02)  # a tiny prompt says little
    assert tokens == settles or tokens == pytest.approx(
        (AUTO_CHUNK_SECONDS - 0.02) / per_token, abs=2
    )
    assert budget.tokens(decoding=False) == InferConfig().chunk


def test_a_generous_max_tokens_keeps_nobody_out():
    scheduler, _, _ = build(max_reqs=8, max_seq_len=100_000, max_total_tokens=100_000)
    for number in range(8):
        scheduler.add(Request(id=number, prompt=[number], max_tokens=99_999), 0)
    assert len(scheduler.schedule(0).slots) == 8
