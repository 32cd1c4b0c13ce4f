"""A budget closes the reasoning at a place that only the request and its tokens decide."""

import numpy as np
import pytest
import tokenizers
from llguidance import LLMatcher
from msgspec.structs import replace

from chitu.ops.cpu.kernels import CpuOps
from chitu.protocol.messages import Sampling, Vocabulary
from chitu.runner.constraints import MAX_OVERRUN, ReasoningTracker
from chitu.text.conversation import Function, Tool, ToolConfig
from chitu.text.formats import REASONING_FORMATS, TOOL_FORMATS, ReplyLayout
from chitu.text.reasoning_budget import ReasoningBudgetBuilder
from chitu.text.tokenizer import FastTokenizer
from support.checkpoints import save_with_mtp
from support.engine import LocalEngine, request
from support.gpus import Late

QWEN = REASONING_FORMATS["qwen3"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_mtp(tmp_path_factory.mktemp("model"))


def tokenizer_of(folder, added=()):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(list(added))
    return FastTokenizer(backend, {})


def budget_of(tokenizer, tokens, is_open=True):
    layout = ReplyLayout(reasoning=QWEN, reasoning_open=is_open, calls=TOOL_FORMATS["hermes"])
    return ReasoningBudgetBuilder(tokenizer).compose(tokens, layout, frozenset([0]))


@pytest.mark.parametrize(
    ("is_open", "added", "script", "expected"),
    [
        (True, [], "abcdef", "abc</think>def"),
        (True, ["</think>"], "abcdef", "abc</think>def"),
        (False, [], "\n<think>abcdef", "\n<think>abc</think>def"),
        (False, ["<think>", "</think>"], "<s><think>abcd", "<s><think>abc</think>d"),
        (False, ["<th", "ink>a"], "<think>abcd", "<think>abc</think>d"),
        (False, [], "No <think>abcdef", None),
        (True, [], "a</think>bcdef", None),
        (True, ["a</", "think>b"], "a</think>bcdef", None),
        (True, [], "ab龜cd", "ab龜</think>cd"),
        (True, [], "ab</b>", "ab</b</think>>"),
        (True, [], "<" * 40, "<" * (3 + MAX_OVERRUN) + "</think>" + "<" * (37 - MAX_OVERRUN)),
        (True, [], 'a<tool_call>\n{"name": "f"}', None),
        (True, [], "a<tool_call></tool_call>", "a<tool_call></to</think>ol_call>"),
        (True, ["<tool_call>"], "<tool_call> is not", "<tool_call> i</think>s not"),
    ],
)
def test_where_a_budget_of_three_closes(folder, is_open, added, script, expected):
    tokenizer = tokenizer_of(folder, added)
    budget, output = budget_of(tokenizer, 3, is_open), []
    running = ReasoningTracker(budget)

    def forced():
        tokens = np.array(output, np.int32)
        token = running.forced(tokens, len(output))
        for known in (0, len(output)):  # as drafts, and as after preemption
            assert ReasoningTracker(budget).forced(tokens, known) == token
        return token

    for token in tokenizer.encode(script, add_special_tokens=False):
        while (closing := forced()) is not None:
            output.append(closing)
        output.append(token)
    expected = expected.replace("</think>", "\n</think>") if expected else script
    assert b"".join(map(tokenizer.token_bytes, output)).decode() == expected


@pytest.mark.parametrize("name", TOOL_FORMATS)
@pytest.mark.parametrize("added", [[], ["<tool_call>", "ead_", "file<", "sh"]])
def test_only_the_opening_of_a_call_ends_the_reasoning(folder, name, added):
    form, tokenizer = TOOL_FORMATS[name], tokenizer_of(folder, added)
    tools = tuple(Tool(name=name) for name in ("sh", "read_file", "mcp__files__read_many"))
    layout = ReplyLayout(
        reasoning=QWEN, reasoning_open=True, calls=form, tool_config=ToolConfig(tools=tools)
    )
    budget = ReasoningBudgetBuilder(tokenizer).compose(200, layout, frozenset())

    def is_closed(text):
        tokens = np.array(tokenizer.encode(text + "z" * 300, add_special_tokens=False), np.int32)
        return ReasoningTracker(budget).forced(tokens, len(tokens)) is not None

    for rest in ("</tool_call> tags.", " shows a call", '\n{"name": <function-name>', "[1]"):
        assert is_closed(f"Calls go in {form.trigger}{rest}")
    for tool in tools:
        assert not is_closed("So " + form.write([Function(tool.name, {"a": 1})]))


@pytest.mark.parametrize(
    "settings",
    [{"mtp_size": 4}, {"mtp_size": 4, "drafter": "ngram"}, {"pp_size": 2}],
    ids=str,
)
def test_drafts_preemption_and_stages_change_nothing(folder, monkeypatch, settings):
    """So hot that the noise, which drafts share, gets many accepted even from random weights."""
    tokenizer = tokenizer_of(folder)
    vocabulary = Vocabulary(256, tokenizer.to_json(), (1,))
    grammar = LLMatcher.grammar_from_regex("[a-z龜\n]*</think>and then[0-9]{9}")
    bans = {"allowed_tokens": tuple(b"abc"), "bad_words": (tuple(b"ab"), tuple(b"ccc"))}

    def asked(number, sampling=None, **fields):
        how = Sampling(temperature=4, choice=number, **sampling or {})
        budget = budget_of(tokenizer, 4 * number)
        return request([9] * 30, 60, how, reasoning_budget=budget, logprobs=1, **fields)

    bound = {"grammar": grammar, "stop_tokens": frozenset([1])}
    requests = [asked(0), asked(5), asked(3, bans), asked(6, bans)]
    requests.append(asked(4, {"logit_bias": {ord("<"): -100}}, **bound))
    expected = LocalEngine(folder, vocabulary, jump_forward=False).run(*requests)
    places = [bytes(output.tokens).index(b"\n</think>") for output in expected]
    assert all(0 <= at - 4 * n < 4 for at, n in zip(places, (0, 5, 3, 6, 4), strict=True))
    assert expected[-1].finish == "stop"

    if "pp_size" not in settings:
        monkeypatch.setattr(CpuOps, "device", Late())
    cramped = {"max_total_tokens": 208, "conservativeness": 0}
    with LocalEngine(folder, vocabulary, **cramped, **settings) as engine:
        outputs = engine.run(*requests)
    assert [(o.tokens, o.logprobs) for o in outputs] == [(o.tokens, o.logprobs) for o in expected]
    assert engine.load.preemptions and (engine.load.accepted_drafts or "pp_size" in settings)

    sent = replace(requests[1], generated=expected[1].tokens[: places[1] + 3])
    [resumed] = LocalEngine(folder, vocabulary).run(sent)  # by a router, in the middle of the tag
    assert sent.generated + resumed.tokens == expected[1].tokens
