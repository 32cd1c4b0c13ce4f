import json
import runpy
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]
tables = SimpleNamespace(**runpy.run_path(str(ROOT / "script/speed_tables.py")))


def save(folder, runs):
    folder.mkdir()
    for name, content in {"processor": {"name": "Chip", "kind": "AVX2"}, **runs}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def test_the_pages_show_the_saved_results():
    for page, text in tables.pages(ROOT).items():
        assert page.read_text("utf-8") == text, "run python script/speed_tables.py"


def test_a_peer_has_its_better_setting_in_each_column(tmp_path):
    run = {
        "chitu": {"start": 4.0, "solo": 30.0, "agents": 200.0},
        "ik": {"start": 1.0, "solo": 10.0, "agents": 0.0},
        "ik-repacked": {"start": 2.0, "solo": 20.0, "agents": 0.0},
        "llama.cpp": {"start": 3.0, "solo": 15.0, "agents": 50.0},
        "llama.cpp-tiled": {"start": 0.0, "solo": 12.0, "agents": 100.0},
        "ratio": {"solo": 1.5, "agents": 2.0},
    }
    save(tmp_path / "chip", {"1.7B-Q4_K_M": run})
    assert tables.comparison(tables.read(tmp_path)).splitlines()[-4:] == [
        "| SmolLM2-1.7B, Q4_K_M | chitu | 4.0 | 30.0 | 200 |",
        "|  | llama.cpp | 3.0 | 15.0 | 100 |",
        "|  | ik_llama.cpp | 1.0 | 20.0 | – |",
        "|  | chitu ÷ the best peer |  | **1.50** | **2.00** |",
    ]


def test_a_bar_is_as_long_as_its_figure(tmp_path):
    run = {
        "chitu": {"solo": 30.0, "prefill": 100.0, "serve": 50.0},
        "ik": {"solo": 10.0, "prefill": 200.0, "serve": 0.0},
        "ik-repacked": {"solo": 20.0, "prefill": 50.0, "serve": 0.0},
        "ratio": {"solo": 1.5},
    }
    save(tmp_path / "chip", {"1.7B-Q4_K_M": run})
    svg = ElementTree.fromstring(tables.plot("Chip", tables.read(tmp_path)[0].runs))
    assert [int(bar.get("width")) for bar in svg.findall("{*}rect")] == [180, 90, 180, 120, 180, 0]


def test_the_headline_spans_the_models(tmp_path):
    runs = {"360M-bf16": {"solo": 2.0, "serve": 3.0}, "MoE-bf16": {"solo": 0.8}}
    save(tmp_path / "chip", {name: {"ratio": ratio} for name, ratio in runs.items()})
    assert "| Chip | bfloat16 | 0.8 to 2.0 | – | 3.0 |" in tables.headline(tables.read(tmp_path))


def test_two_processors_of_one_kind_are_refused(tmp_path):
    save(tmp_path / "old", {})
    save(tmp_path / "new", {})
    with pytest.raises(ValueError, match="one folder for each kind"):
        tables.read(tmp_path)
