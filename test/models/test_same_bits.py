"""Every family keeps its bits under batching, cache hits, preemption and drafts."""

import random

import pytest

from chitu.protocol.messages import Sampling
from support.checkpoints import VARIANTS, save_checkpoint
from support.engine import GREEDY, LocalEngine, request

pytestmark = pytest.mark.slow

STORY = random.Random(0).choices(range(2, 256), k=100)
SEEDED = Sampling(temperature=2, seed=7)
# Few tokens soon repeat, so some n-gram drafts are right and some are wrong.
REPEATING = Sampling(temperature=3, seed=1, allowed_tokens=(7, 8))
WATCHED = [
    request(STORY, 20, GREEDY, logprobs=5),
    request(STORY[:70] + [7, 8] * 5, 40, REPEATING, logprobs=5),
    request(STORY[:1], 30, SEEDED, logprobs=0),
]
OTHERS = [request(STORY[:n] + [n] * 9, 30) for n in (20, 64, 3)]
CRAMPED = {"max_total_tokens": 160, "conservativeness": 0, "prefill_chunk_size": 23}
RECURRENT = ("qwen3_5", "qwen3_next", "deepseek_v4", "lfm2", "granitemoehybrid", "nemotron_h")


def bits(outputs):
    return [(output.tokens, output.logprobs, output.finish) for output in outputs]


@pytest.mark.parametrize("variant", VARIANTS)
def test_under_any_load(tmp_path, variant):
    family, overrides = VARIANTS[variant]
    folder = save_checkpoint(tmp_path, family, **overrides)
    alone = LocalEngine(folder, prefix_cache=False)
    expected = bits(alone.run(each)[0] for each in WATCHED)

    drafter = "ngram" if family.startswith(RECURRENT) else "self"
    engine = LocalEngine(folder, page_size=16, drafter=drafter, mtp_size=4, **CRAMPED)
    assert bits(engine.run(*OTHERS, *WATCHED)[3:]) == expected
    load = engine.load
    assert load.preemptions and 0 < load.accepted_drafts < load.proposed_drafts

    # The next turn of a conversation starts from the pages of its answer.
    [answer] = engine.run(WATCHED[0])
    turn = request(STORY + answer.tokens + [5, 6], 5, logprobs=5)
    [warm] = engine.run(turn)
    assert warm.cached_tokens == 112 and bits([warm]) == bits(alone.run(turn))
