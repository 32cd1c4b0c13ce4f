"""Conversations hit the cache on windows and snapshots, although their pool is small.

Most run at real sizes and default settings, so no model is behind the scheduler.
"""

import random
from itertools import count

import pytest

from chitu.protocol.messages import Request
from chitu.protocol.step import StepResult
from support.checkpoints import save_checkpoint
from support.engine import LocalEngine, request
from support.hashing import build

KINDS = {
    "window": {"windows": [1024, None]},
    "short window": {"windows": [128, None]},
    "window alone": {"windows": [1024]},
    "snapshots": {"windows": [9, None], "snapshots": True},
    "skew window": {"windows": [1024, None], "cache_type": "skew"},
    "skew snapshots": {"windows": [9, None], "snapshots": True, "cache_type": "skew"},
}
SAID = 0  # every token of an answer


class Chat:
    def __init__(self, **settings):
        self.scheduler, self.cache, _ = build(**{"max_reqs": 4, "max_seq_len": 131072} | settings)
        self._ids, self._words, self.most_held = count(), count(1), 0

    def text(self, length):
        return [next(self._words)] * length

    def add(self, prompt, answer=1):
        self.scheduler.add(Request(id=next(self._ids), prompt=prompt, max_tokens=answer), 0)

    def step(self):
        step = self.scheduler.schedule(0)
        self.most_held = max(self.most_held, len(self.cache.pools[-1].ref_counts))
        return self.scheduler.update(StepResult({slot: [SAID] for slot in step.slots}))

    def ask(self, prompt, answer=1):
        """The prompt's cached tokens."""
        self.add(prompt, answer)
        outputs = []
        while not self.scheduler.idle:
            outputs += self.step()
        return outputs[0].cached_tokens

    def churn(self):
        """Another's prompt, longer than the whole pool."""
        self.ask(self.text(self.cache.pools[-1].group.pages * self.cache.page_size + 1000))

    def floor(self, tokens):
        return tokens - tokens % self.cache.page_size


@pytest.fixture(params=KINDS)
def chat(request):
    return Chat(**KINDS[request.param])


def test_agents_that_take_turns_go_on_from_their_answers(chat):
    histories = [chat.text(3000 + 111 * agent) for agent in range(4)]
    expected = [0] * 4
    for _ in range(3):
        for agent, history in enumerate(histories):
            assert chat.ask(history, 150) == expected[agent]
            expected[agent] = chat.floor(len(history) + 149)
            history += [SAID] * 150 + chat.text(1500)
        chat.churn()


@pytest.mark.parametrize("length", [4100, 4200])  # the first has its last 5 tokens across two pages
def test_a_history_without_its_reasoning_goes_on_from_the_last_prompt(chat, length):
    history, opening = chat.text(length - 5), chat.text(5)
    chat.ask(history + opening, 2000)
    chat.churn()
    assert chat.ask(history + chat.text(300) + opening) == chat.floor(len(history))


def test_a_retry_and_an_edit_of_the_last_message(chat):
    chat.ask(first := chat.text(3000), 200)
    history = first + [SAID] * 200
    chat.ask(second := history + chat.text(2500), 200)
    chat.churn()
    assert chat.ask(second, 200) == chat.floor(len(second) - 1)
    assert chat.ask(history + chat.text(50)) == chat.floor(len(history) - 1)


def test_a_shared_system_prompt_is_read_at_most_twice(chat):
    system, cached = chat.text(5000), []
    for _ in range(3):
        cached.append(chat.ask(system + chat.text(3000)))
        chat.churn()
    assert cached == [0, 0, chat.floor(5000)]


def test_a_branch_is_kept_for_a_request_that_waits_for_a_slot(chat):
    system = chat.text(5000)
    chat.add(system + chat.text(40_000))
    chat.step()
    chat.scheduler.free_slots.clear()
    assert chat.ask(system + chat.text(3000)) == 0  # the first one's
    assert chat.scheduler.load().cached_tokens == chat.floor(5000)


def test_a_preempted_request_goes_on_where_it_was(chat):
    chat.add(chat.text(3000), 999)
    [seq] = chat.scheduler.sequences.values()
    while seq.generated < 700:
        chat.step()
    chat.scheduler.preempt(seq)
    chat.scheduler.waiting.discard(seq)
    chat.add(chat.text(40_000))
    while len(chat.scheduler.sequences) > 1:
        chat.step()
    assert chat.scheduler.match_prefix(seq) == chat.floor(3699)


def test_old_resume_points_make_way(chat):
    prompts = [chat.text(2000) for _ in range(40)]
    for prompt in prompts:
        chat.ask(prompt)
    assert [chat.ask(prompts[index]) for index in (-1, -8, 0)] == [chat.floor(1999)] * 2 + [0]


@pytest.mark.parametrize("cache_type", ["paged", "skew"])
def test_a_long_request_holds_a_window_and_touches_little_more(cache_type):
    chat = Chat(windows=[1024, None], cache_type=cache_type, max_reqs=32)
    chat.ask(chat.text(130_000), 500)
    pool = chat.cache.pools[-1]
    assert chat.most_held == (1024 + 512) // 16
    assert (pool.group.pages - len(pool.free)) * 16 < 11 * 1024


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("cache_type", ["paged", "skew"])
@pytest.mark.slow
def test_a_model_keeps_its_bits_at_every_resume_point(tmp_path, family, cache_type):
    def text(length):
        return rng.choices(range(2, 256), k=length)

    def ask(prompt, answer=1):
        asked = request(prompt, answer, logprobs=2)
        [warm], [cold] = engine.run(asked), uncached.run(asked)
        assert (warm.tokens, warm.logprobs) == (cold.tokens, cold.logprobs)
        for _ in range(3):  # others' prompts, with more pages than the window's pool
            engine.run(request(text(480)))
        return warm

    rng, folder = random.Random(0), save_checkpoint(tmp_path, family, max_position_embeddings=512)
    settings = {"page_size": 16, "prefill_chunk_size": 48, "max_reqs": 8}
    engine = LocalEngine(folder, cache_type=cache_type, **settings)
    uncached = LocalEngine(folder, prefix_cache=False, **settings)
    [scheduler] = engine.engine.scheduler.schedulers
    assert scheduler.block_manager.pools[1].group.pages < 3 * 480 // 16
    assert engine.ready.max_seq_len == 512
    first = ask(prompt := text(200), 70)
    assert ask(prompt + first.tokens + text(20)).cached_tokens == 256
    assert ask(prompt[:190] + text(20)).cached_tokens == 176
