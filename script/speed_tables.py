"""Rewrites the speed tables of README.md and docs/performance.md, and the README's plot.

docs/benchmarks.md describes their source, benchmarks/results. It takes no arguments.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

ROOT = Path(__file__).parents[1]
KINDS = ("AVX2", "AVX-512 with BF16 and VNNI", "AMX")
MODELS = {
    "135M": "SmolLM2-135M",
    "360M": "SmolLM2-360M",
    "1.7B": "SmolLM2-1.7B",
    "3B": "SmolLM3-3B",
    "MoE": "Granite 3.1 1B-A400M (MoE)",
}
WEIGHTS = {"bf16": "bfloat16", "int8": "int8", "int4": "int4"}  # any other is a GGUF type
ENGINES = {"chitu": "chitu", "llama.cpp": "llama.cpp", "ik": "ik_llama.cpp", "vllm": "vLLM"}
HEADLINE = {"solo": "one user", "prefill": "a prompt of 1,024", "serve": "16 users"}
PLOTTED = ("AVX2", {("360M", "bf16"), ("1.7B", "Q4_K_M")})  # a kind of processor, and its runs
MISSING = "–"
REGION = re.compile(r"(<!-- Made by script/speed_tables.py -->\n).*?(<!-- end -->)", re.DOTALL)


@dataclass(frozen=True)
class Run:
    model: str
    weights: str
    engines: dict[str, dict[str, float]]
    ratio: dict[str, float]
    note: str | None


@dataclass(frozen=True)
class Processor:
    name: str
    kind: str
    runs: list[Run]


def read(results: Path) -> list[Processor]:
    processors: dict[str, Processor] = {}
    for folder in sorted(path for path in results.iterdir() if path.is_dir()):
        about = json.loads((folder / "processor.json").read_text("utf-8"))
        kind, notes = about["kind"], about.get("notes", {})
        if kind not in KINDS or kind in processors:
            raise ValueError(f"{folder}: keep at most one folder for each kind of {KINDS}")
        runs = [_run(path, notes.get(path.stem)) for path in sorted(folder.glob("*-*.json"))]
        runs.sort(key=lambda r: (_place(r.weights, WEIGHTS), r.weights, _place(r.model, MODELS)))
        processors[kind] = Processor(about["name"], kind, runs)
    return [processors[kind] for kind in KINDS if kind in processors]


def _run(path: Path, note: str | None) -> Run:
    model, _, weights = path.stem.rpartition("-")
    engines = json.loads(path.read_text("utf-8"))
    if not (ratio := engines.pop("ratio", None)):
        raise ValueError(f"{path} has no ratio: a run needs chitu and at least one peer")
    return Run(model, weights, engines, ratio, note)


def _place(name: str, names: dict[str, str]) -> int:
    return [*names, name].index(name)


def comparison(processors: list[Processor]) -> str:
    return "\n".join(map(_section, processors))


def _section(processor: Processor) -> str:
    workloads = list(dict.fromkeys(name for run in processor.runs for name in run.ratio))
    rows = [row for run in processor.runs for row in _rows(run, workloads)]
    table = _table(["model and weights", "engine", "start, s", *workloads], rows)
    notes = "".join(f"- {_label(run)}: {run.note}\n" for run in processor.runs if run.note)
    return "\n".join(filter(None, [f"### {processor.kind}: {processor.name}\n", table, notes]))


def _settings(run: Run) -> dict[str, list[dict[str, float]]]:
    """For each engine, its figures under each of its settings."""
    settings: dict[str, list[dict[str, float]]] = {}
    for name, figures in run.engines.items():
        settings.setdefault(name.partition("-")[0], []).append(figures)
    return dict(sorted(settings.items(), key=lambda item: _place(item[0], ENGINES)))


def _rows(run: Run, workloads: list[str]) -> list[list[str]]:
    settings = _settings(run)
    rows = [
        [
            "" if number else _label(run),
            ENGINES.get(engine, engine),
            _figure(min(_measured(settings[engine], "start"), default=0)),
            *(_figure(max(_measured(settings[engine], name), default=0)) for name in workloads),
        ]
        for number, engine in enumerate(settings)
    ]
    ratios = [f"**{run.ratio[n]:.2f}**" if n in run.ratio else MISSING for n in workloads]
    return [*rows, ["", "chitu ÷ the best peer", "", *ratios]]


def headline(processors: list[Processor]) -> str:
    rows = []
    for processor in processors:
        for weights, runs in groupby(processor.runs, lambda run: run.weights):
            ratios = [run.ratio for run in runs]
            spans = [_span(_measured(ratios, name)) for name in HEADLINE]
            rows.append([processor.name, WEIGHTS.get(weights, weights), *spans])
    return _table(["processor", "weights", *HEADLINE.values()], rows)


def plot(processor: str, runs: list[Run]) -> str:
    """An SVG with a row of bar charts for each run. Its greys suit light and dark pages."""
    left, panel, longest, line = 104, 236, 180, 22
    parts, y = [], 0

    def text(x: float, words: str, weight: str = "normal") -> None:
        parts.append(f'<text x="{x:.0f}" y="{y}" font-weight="{weight}">{words}</text>')

    for run in runs:
        y += line
        text(0, f"{_label(run)}: tokens a second on two cores of an {processor}", "bold")
        y += line
        for column, title in enumerate(HEADLINE.values()):
            text(left + column * panel, title)
        for engine, settings in _settings(run).items():
            y += line
            weight, fill = ("bold", "#c4322b") if engine == "chitu" else ("normal", "#a3abb5")
            text(0, ENGINES.get(engine, engine), weight)
            for column, name in enumerate(HEADLINE):
                value, x = max(_measured(settings, name), default=0), left + column * panel
                width = longest * value / max(_measured(list(run.engines.values()), name))
                size = f'width="{width:.0f}" height="15"'
                parts.append(f'<rect x="{x}" y="{y - 12}" {size} rx="2" fill="{fill}"/>')
                text(x + width + 6, _figure(value), weight)
        y += line // 2
    frame = f'viewBox="0 0 {left + len(HEADLINE) * panel} {y}" xmlns="http://www.w3.org/2000/svg"'
    style = 'font-family="system-ui, sans-serif" font-size="13" fill="#747d88"'
    return "\n".join([f"<svg {frame} {style}>", *parts, "</svg>\n"])


def _measured(rows: list[dict[str, float]], name: str) -> list[float]:
    """A workload that failed or was left out is recorded as 0."""
    return [row[name] for row in rows if row.get(name)]


def _label(run: Run) -> str:
    return f"{MODELS.get(run.model, run.model)}, {WEIGHTS.get(run.weights, run.weights)}"


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 99.95 else 1}f}" if value else MISSING


def _span(ratios: list[float]) -> str:
    if not ratios:
        return MISSING
    return " to ".join(dict.fromkeys(f"{end:.1f}" for end in (min(ratios), max(ratios))))


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def pages(root: Path) -> dict[Path, str]:
    """What each page should hold."""
    processors = read(root / "benchmarks/results")
    kind, wanted = PLOTTED
    [plotted] = (each for each in processors if each.kind == kind)
    runs = [run for run in plotted.runs if (run.model, run.weights) in wanted]
    return {root / "docs/race.svg": plot(plotted.name, runs)} | {
        root / name: _filled(root / name, make(processors))
        for name, make in [("README.md", headline), ("docs/performance.md", comparison)]
    }


def _filled(page: Path, tables: str) -> str:
    text, count = REGION.subn(lambda m: f"{m[1]}\n{tables}\n{m[2]}", page.read_text("utf-8"))
    if count != 1:
        raise ValueError(f"{page} must have one marked region, and has {count}")
    return text


if __name__ == "__main__":
    for page, text in pages(ROOT).items():
        page.write_text(text, "utf-8")
