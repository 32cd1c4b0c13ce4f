"""Random histories of arrivals and aborts, in pools of random size, under every policy."""

import random
from collections import Counter, deque
from itertools import pairwise

import pytest

from chitu.protocol.messages import Request
from chitu.scheduler import block_manager
from chitu.scheduler.block_manager import NO_PAGE
from support.engine import join, nothing_yet
from support.hashing import VOCABULARY, build, solo_run
from support.tools import EVERYTHING, repeats, slow

POLICIES = ["request_preset,prefill_first", "dfs-weight"]
MORE_POLICIES = [
    *slow("fcfs", "stride", "prefix_align", "random", "lpm,deadline"),
    *repeats("request_preset", "prefill_first", "lpm", "deadline"),  # each is in a pair above
]
OWNERS = ["usual"] * 9 + ["other"]


def random_request(rng, number, longest, earlier):
    """Often an earlier conversation, cut short or carried on."""
    prompt = rng.choice([[], *earlier])[: rng.choice([rng.randrange(50), 99])]
    prompt += rng.choices(range(VOCABULARY), k=rng.choice([0, 1, 5, 20]) or not prompt)
    prompt = prompt[: rng.randint(max(longest // 2, 1), longest)]
    return Request(
        id=number,
        prompt=prompt,
        max_tokens=rng.randint(0, min(longest - len(prompt), 25)),
        stop_tokens=frozenset([0] if rng.random() < 0.2 else []),
        prompt_logprobs=0 if rng.random() < 0.15 else None,
        priority=rng.choice([-1, 1, 1, 5]),
        extra_keys=(rng.choice(OWNERS),),
    )


def nodes(node):
    for child in node.children.values():
        yield child
        yield from nodes(child)


def check_invariants(cache, tables):
    tree = list(nodes(cache.tree.root)) if cache.tree else []
    for pool in cache.pools:
        unreferenced = [*pool.free, *pool.cached, *pool.passed]
        assert sorted([*unreferenced, *pool.ref_counts]) == list(range(pool.group.pages))
        held = [page for table in tables if table.pages for page in table.pages[pool.index]]
        assert Counter(held) == pool.ref_counts
        in_tree = {node.pages[pool.index] for node in tree} - {NO_PAGE}
        assert in_tree - pool.ref_counts.keys() == {*pool.cached, *pool.passed}
    assert all(node.users or node.children or max(node.pages) > NO_PAGE for node in tree)
    assert tables or not any(pool.reserved for pool in cache.pools)
    assert tables or not any(node.users or node.writers for node in tree)


def run_history(policy, seed):
    rng = random.Random(f"{policy} {seed}")
    windows = rng.choice([[None], [None], [6], [None, 9], [3, 11]])
    page_size, depth = rng.choice([1, 2, 4, 7]), rng.choice([1, 2, 3])
    skew = rng.random() < 0.3
    scheduler, cache, runner = build(
        windows,
        policy,
        conservativeness=rng.choice([0, 0, 0.3, 1]),
        max_wait=rng.choice([3, 1000]),
        max_reqs=rng.randint(1, 8),
        max_seq_len=60,
        pp_size=rng.choice([1, depth]),
        mtp_size=rng.choice([1, 1, 2, 5]),
        page_size=page_size,
        num_blocks=rng.choice([-1, *(tokens // page_size for tokens in (20, 35, 70, 120))]),
        cache_type="skew" if skew else "paged",
        prefix_cache=rng.random() < 0.85,
        prefill_chunk_size=rng.choice([None, "auto", 1, 3, 8, 16]),
    )
    expected, got, aborted, earlier = {}, {}, set(), []
    in_flight = deque()
    for now in range(5000):
        while len(expected) < 16 and rng.random() < 0.4:
            request = random_request(rng, len(expected), runner.layout.max_seq_len, earlier)
            expected[request.id], got[request.id] = solo_run(request, windows), nothing_yet()
            earlier.append(request.prompt + expected[request.id][0])
            scheduler.add(request, now)
        if expected and rng.random() < 0.03:
            aborted.add(victim := rng.randrange(len(expected)))
            scheduler.remove(victim)
        if rng.random() < 0.01:
            cache.flush(rng.choice(OWNERS))
        while len(in_flight) < depth and (step := scheduler.schedule(now)):
            in_flight.append(step)
        if in_flight:
            for output in scheduler.update(runner.run(in_flight.popleft())):
                assert output.id not in aborted
                join(got[output.id], output)
        tables = [seq.block_table for seq in scheduler.sequences.values()]
        check_invariants(cache, tables)
        for run in (t.pages[0] for t in tables if skew and t.pages and None in windows):
            assert all(after == page + 1 for page, after in pairwise(run))
        if len(expected) == 16 and scheduler.idle:
            break

    assert scheduler.idle and scheduler.load().cache_usage == 0
    assert not (skew and scheduler.load().preemptions)
    for number, (tokens, scores) in expected.items():
        if number in aborted:
            assert got[number].tokens == tokens[: len(got[number].tokens)]
        else:
            assert got[number].finish in ("stop", "length")
            assert (got[number].tokens, got[number].prompt_logprobs) == (tokens, scores)
    return scheduler.load()


@pytest.mark.parametrize("policy", POLICIES + MORE_POLICIES)
def test_every_request_ends_with_the_output_of_its_solo_run(policy, monkeypatch):
    monkeypatch.setattr(block_manager, "_PROMPT_TAIL", 2)  # or these prompts would be all tail
    seeds = range(150 if EVERYTHING or policy == POLICIES[0] else 45)
    loads = [run_history(policy, seed) for seed in seeds]
    assert sum(load.preemptions for load in loads) > len(seeds) / 3
    assert sum(load.cached_tokens for load in loads) > len(seeds) * 100 / 3
