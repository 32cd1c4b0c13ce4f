"""The vision tower's work is bounded in each step, and every row finds its embeddings."""

import random
from collections import deque

import pytest

from chitu.protocol.messages import Image, Request
from chitu.scheduler.images import TowerCosts
from support.engine import join, nothing_yet
from support.hashing import VOCABULARY, build, solo_run

COSTS = TowerCosts(layers=5, per_token=0.5, per_pair=0.05, held_tokens=20, cached_tokens=20)


class Tower:
    """Keeps what a runner would, and fails where one would lack something."""

    def __init__(self, runner, costs=COSTS):
        self.runner, self.costs, self.requests = runner, costs, {}
        self.layers, self.lengths, self.positions, self.read = {}, {}, {}, []

    def run(self, step):
        for new in step.new_requests:
            self.requests[new.slot], self.positions[new.slot] = new.request, new.cached
        for key in step.dropped_images:
            del self.layers[key]
        for work in step.tower:
            request = self.requests[work.slot]
            key = request.extra_keys, (image := request.images[work.image]).digest
            assert self.layers.get(key, 0) == work.start < work.end <= self.costs.layers
            self.layers[key], self.lengths[key] = work.end, image.length
            self.read += [image.digest] * (work.end == self.costs.layers)
            assert sum(done < self.costs.layers for done in self.layers.values()) <= 1
        assert sum(map(self.lengths.get, self.layers)) <= 2 * self.costs.held_tokens
        for slot, count in zip(step.slots, step.counts, strict=True):
            request, start = self.requests[slot], self.positions[slot]
            self.positions[slot] = end = start + count
            for image in request.images:
                if image.start < end and start < image.end:
                    assert self.layers[request.extra_keys, image.digest] == self.costs.layers
                    assert end >= image.end or not image.bidirectional
        return self.runner.run(step)


def asking(number, *parts, bidirectional=False, max_tokens=3, **fields):
    """A part is a list of tokens, or the length of an image, which also tells images apart."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, int):
            unread = {"height": 0, "width": 0, "pixels": b"", "levels": b""}
            place = {"start": len(prompt), "length": part, "bidirectional": bidirectional}
            images.append(Image(digest=bytes([part]), **place, **unread))
        prompt += [1] * part if isinstance(part, int) else part
    return Request(id=number, prompt=prompt, images=tuple(images), max_tokens=max_tokens, **fields)


def start(policy="fcfs", costs=COSTS, **settings):
    settings = {"max_reqs": 4, "max_seq_len": 200} | settings
    scheduler, _, runner = build([None], policy, tower=costs, **settings)
    return scheduler, Tower(runner, costs)


def finish(scheduler, tower):
    """The steps, and the ids in the order in which they ended."""
    steps, ended = [], []
    while not scheduler.idle:
        steps.append(scheduler.schedule(0))
        ended += [out.id for out in scheduler.update(tower.run(steps[-1])) if out.finish]
    return steps, ended


@pytest.mark.parametrize("chunk", [4, 25])
def test_decoding_goes_on_while_images_are_read(chunk):
    scheduler, tower = start(prefill_chunk_size=chunk)
    scheduler.add(asking(0, [2], max_tokens=150), 0)
    scheduler.add(asking(1, [3], 10, [4], 9, [5]), 0)
    steps, ended = finish(scheduler, tower)
    assert ended == [1, 0] and tower.read == [b"\x0a", b"\x09"]
    assert all(0 in step.slots for step in steps)
    work = [sum(step.counts) - 1 + sum(each.cost for each in step.tower) for step in steps]
    assert max(work) <= max(chunk, 10)  # a layer of the larger image


def test_the_budget_follows_the_time_of_the_tower():
    costs = TowerCosts(400, 1.0, 0.0, 20, 20)
    scheduler, tower = start(costs=costs, prefill_chunk_size="auto")
    scheduler.add(asking(0, [2], max_tokens=150), 0)
    scheduler.add(asking(1, 10, [5]), 0)
    seconds = []
    while not tower.read:
        result = tower.run(step := scheduler.schedule(0))
        seconds.append(sum(each.cost for each in step.tower) / 1000)
        result.seconds = seconds[-1]
        scheduler.update(result)
    assert seconds[3:-1] and all(0.28 < each <= 0.3 for each in seconds[3:-1])


def test_alone_it_takes_no_more_steps_than_the_budget_needs():
    scheduler, tower = start(prefill_chunk_size=128)
    scheduler.add(asking(1, [3], 8, [4], 9, [5], max_tokens=1), 0)
    assert len(finish(scheduler, tower)[0]) == 1


def test_short_and_urgent_requests_pass_a_long_one():
    scheduler, tower = start("request_preset", prefill_chunk_size=25)
    scheduler.add(asking(0, 10, 9, 8, 7, [5]), 0)
    for _ in range(2):
        scheduler.update(tower.run(scheduler.schedule(0)))
    scheduler.add(asking(1, [6] * 30), 0)
    scheduler.add(asking(2, 6, [5], priority=5), 0)
    assert finish(scheduler, tower)[1][-1] == 0
    assert tower.read[:2] == [b"\x0a", b"\x06"]


def test_an_abort_frees_the_tower():
    scheduler, tower = start(prefill_chunk_size=4)
    scheduler.add(asking(0, 10, [5]), 0)
    for _ in range(2):
        scheduler.update(tower.run(scheduler.schedule(0)))
    assert list(tower.layers.values()) == [2]
    scheduler.remove(0)
    scheduler.add(asking(1, 6, [5]), 0)
    finish(scheduler, tower)
    assert tower.read == [b"\x06"] and len(tower.layers) == 1


def test_random_histories_end_with_the_outputs_of_solo_runs():
    preemptions = 0
    for seed in range(150):
        rng = random.Random(seed)
        depth, both_ways = rng.choice([1, 2, 3]), rng.random() < 0.3
        scheduler, tower = start(
            rng.choice(["fcfs", "stride", "random", "request_preset"]),
            TowerCosts(rng.choice([1, 4]), rng.choice([0.01, 2]), 0.01, 20, rng.choice([0, 20])),
            conservativeness=0,
            max_wait=rng.choice([3, 1000]),
            max_reqs=rng.randint(1, 8),
            max_seq_len=60,
            pp_size=rng.choice([1, depth]),
            page_size=4,
            num_blocks=rng.choice([-1, 18]),
            prefill_chunk_size=rng.choice([None, 1, 3, 16]),
        )
        expected, got, in_flight = {}, {}, deque()
        for now in range(5000):
            if len(got) < 12 and rng.random() < 0.4:
                choices = [[2], [3, 4, 5], [rng.randrange(VOCABULARY)] * 6, 3, 7, 9, 10]
                parts = rng.choices(choices, k=rng.randint(1, 4))
                own = {"max_tokens": rng.randint(1, 19), "priority": rng.choice([1, 5])}
                request = asking(len(got), *parts, bidirectional=both_ways, **own)
                expected[request.id], got[request.id] = solo_run(request, [None])[0], nothing_yet()
                scheduler.add(request, now)
            if got and rng.random() < 0.02:
                scheduler.remove(victim := rng.randrange(len(got)))
                expected.pop(victim, None)
            if got and rng.random() < 0.01:
                scheduler.flush_cache(request.extra_keys[0])
            while len(in_flight) < depth and (step := scheduler.schedule(now)):
                in_flight.append(step)
            for output in scheduler.update(tower.run(in_flight.popleft())) if in_flight else ():
                join(got[output.id], output)
            if len(got) == 12 and scheduler.idle:
                break
        assert scheduler.idle, seed
        assert {number: got[number].tokens for number in expected} == expected
        preemptions += scheduler.load().preemptions
    assert preemptions > 20
