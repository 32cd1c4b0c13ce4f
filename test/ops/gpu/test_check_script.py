"""script/gpu_check.py, on tests of its own."""

import json
import runpy
from pathlib import Path

import pytest

TESTS = {
    "test_some.py": """
import pytest
def test_right(): assert 2 > 1
def test_wrong(): assert "too large" == "just right"
def test_absent(): pytest.skip("it needs two GPUs")
""",
    "test_none.py": "import pytest; pytest.importorskip('a_large_library')",
    "test_slow.py": "import time; time.sleep(600)",
}


@pytest.fixture
def check(tmp_path, monkeypatch):
    main = runpy.run_path(Path(__file__).parents[3] / "script/gpu_check.py")["main"]
    (tmp_path / "test/ops/gpu").mkdir(parents=True)
    for name, source in TESTS.items():
        (tmp_path / "test/ops/gpu" / name).write_text(source)
    monkeypatch.chdir(tmp_path)
    for name in ("TRITON_INTERPRET", "TEST_ON_GPU", "PYTEST_DISABLE_PLUGIN_AUTOLOAD"):
        monkeypatch.setenv(name, "1")
    main.__globals__["find_spec"] = lambda name: name != "xdist"

    def run(stages, seconds=60):
        main.__globals__.update(STAGES=stages, SECONDS=seconds)
        return main([]), json.loads((tmp_path / "gpu_report.json").read_text())

    return run


def test_the_report_names_what_failed_and_what_was_skipped(check, capsys):
    status, report = check({"some": ["test_some.py"], "none": ["test_none.py"], "speed": {}})
    some, none, speed = report["stages"].values()
    assert status and "torch" in report["machine"]["packages"]
    assert (some["result"], some["passed"]) == ("failed", 1) and "too large" in some["failed"][
        "test_wrong"
    ]
    assert some["skipped"] == {"test_absent": "it needs two GPUs"}
    assert none["result"] == speed["result"] == "skipped"
    assert "test_none: could not import 'a_large_library'" in capsys.readouterr().out


def test_stages_that_find_no_time_fail(check):
    status, report = check({"slow": ["test_slow.py"], "later": ["test_some.py"]}, seconds=1)
    assert (
        status and [stage["result"] for stage in report["stages"].values()] == ["out of time"] * 2
    )
