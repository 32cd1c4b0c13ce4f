import json
from functools import partial
from itertools import pairwise

import pytest

from chitu.config.schema import DebugConfig
from chitu.errors import ChituError
from chitu.runner.profiler import Profiler
from support.engine import LocalEngine, request

ASKED = (request([5, 6, 7] * 4, 5), request(range(9), 5))


def traced(folder, model="Qwen3-0.6B", debug=None, **overrides):
    """Its spans, once it has given the answers that it gave untraced."""
    start = partial(LocalEngine, model, miniature=True, max_seq_len=64, **overrides)
    expected = start().run(*ASKED)
    assert start(trace_dir=str(folder), **debug or {}).run(*ASKED) == expected
    [file] = folder.iterdir()
    events = json.loads(file.read_bytes())["traceEvents"]
    return [each for each in events if each["ph"] == "X"]


def named(spans, name):
    return [each for each in spans if each["name"] == name and each["cat"] != "kernel"]


def is_within(inner, outers, slack=0.01):
    return any(
        outer["ts"] - slack <= inner["ts"] <= outer["ts"] + outer["dur"] - inner["dur"] + slack
        for outer in outers
    )


def test_kernels_lie_in_the_runners_spans_and_those_in_the_loops(tmp_path):
    spans = traced(tmp_path)
    phases = [each for each in spans if each["cat"] == "loop"]
    assert [each["name"] for each in phases] == ["plan", "start", "wait", "update"] * 5
    assert all(a["ts"] + a["dur"] <= b["ts"] + 0.01 for a, b in pairwise(phases))
    sizes = [{"requests": 2, "rows": rows} for rows in (21, 2, 2, 2, 2)]
    for name in ("plan", "update", "step", "forward"):
        assert [each["args"] for each in named(spans, name)] == sizes
    parts = [each for name in ("forward", "head", "sampling") for each in named(spans, name)]
    assert len(parts) == 15 and all(is_within(each, named(spans, "start")) for each in parts)
    kernels = [each for each in spans if each["cat"] == "kernel"]
    assert {each["args"]["rows"] for each in kernels} == {21, 2}
    assert all(is_within(each, parts) for each in kernels)


@pytest.mark.parametrize(
    ("model", "drafter"), [("DeepSeek-R1", "mtp"), ("Qwen3-0.6B", "ngram")], ids=["mtp", "ngram"]
)
def test_drafting_on_the_runners_own_thread(tmp_path, model, drafter):
    settings = {"drafter": drafter, "mtp_size": 3, "schedule_overlap": True}
    spans = traced(tmp_path, model, {"trace_kernels": False}, **settings)
    [runner] = {each["tid"] for each in named(spans, "drafting") + named(spans, "forward")}
    assert named(spans, "drafting") and runner != named(spans, "plan")[0]["tid"]
    assert all(each["cat"] != "kernel" for each in spans)


def test_other_ops_get_their_kernels_from_torch(tmp_path):
    spans = traced(tmp_path, attn_type="ref")
    kernels = [each for each in spans if each["name"].startswith("aten::")]
    # torch has another clock, and the two are read a moment apart.
    starts = named(spans, "start")
    inside = [is_within(each, starts, slack=1000) for each in kernels]
    assert sum(inside) > len(inside) / 2


def test_a_full_trace_is_whole_and_the_engine_goes_on(tmp_path, caplog):
    spans = traced(tmp_path, debug={"trace_mib": 0.015})
    [file] = tmp_path.iterdir()
    assert file.stat().st_size <= 0.015 * 2**20 and 0 < len(named(spans, "forward")) < 5
    assert caplog.text.count("it has reached debug.trace_mib") == 1


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ChituError, match=r"cannot write to debug\.trace_dir"):
        Profiler(DebugConfig(trace_dir=str(tmp_path / "file")), 0)
