"""The stages of script/gpu_check.sh, most telling first, and their report.

With TRITON_INTERPRET=1 it rehearses on the CPU, and measures nothing.
"""

import json
import os
import platform
import signal
import subprocess
import sys
import time
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from xml.etree import ElementTree

REPORT, VERSION = Path("gpu_report.json"), 1
SECONDS = 570  # for all stages. Those that find no time left are reported as such
NEEDED = "hydra jinja2 llguidance msgspec numpy pytest rich safetensors torch tqdm triton yaml zmq"
LISTED = ("torch", "triton", "flash", "transformers", "numpy", "nvidia-nccl", "nvidia-cublas")

# A stage is some files of test/ops/gpu, or the settings of a benchmark.
STAGES: dict[str, list[str] | dict[str, str]] = {
    "the start-up check and miniatures of real models": ["test_presets.py"],
    "speed": {},
    "kernels": ["test_kernels.py", "test_attention.py", "test_mixing.py"],
    "whole models against transformers": ["test_generate.py", "test_self_check.py"],
    "speed with infer.batch_invariant": {"infer.batch_invariant": "true"},
    "libraries": ["test_libraries.py"],
}

Json = dict[str, Any]


def describe_machine(interprets: bool) -> Json:
    if missing := [name for name in NEEDED.split() if not find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}: run script/setup.sh test")
    import torch

    if not (interprets or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} sees no GPU. To rehearse, set TRITON_INTERPRET=1")
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {
        "gpus": [f"{gpu.name}, {gpu.total_memory >> 20} MiB" for gpu in gpus],
        "interpreted": interprets,
        "cuda": torch.version.cuda or torch.version.hip,
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": {p.name: p.version for p in distributions() if p.name.startswith(LISTED)},
    }


def run(arguments: list[str], seconds: float) -> tuple[str, str]:
    """How a Python command ended, and its output."""
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *arguments], **pipes, process_group=0) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "out of time", process.communicate()[0]
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return "failed" if process.returncode else "passed", output


def run_tests(files: list[str], seconds: float) -> Json:
    # Nearly all of the time goes in compiling kernels, which several processes can share out.
    workers = ["-n", "auto", "--maxprocesses", "12"] if find_spec("xdist") else []
    with TemporaryDirectory() as folder:
        listing = Path(folder, "results.xml")
        options = ["-q", "--tb=short", f"--junit-xml={listing}", *workers]
        result, output = run(["-m", "pytest", *options, *files], seconds)
        if not listing.exists():
            return {"result": result, "output": output[-4000:]}
        cases = list(ElementTree.parse(listing).iter("testcase"))
    failed, skipped = {}, {}
    for case in cases:
        for problem in (*case.iter("failure"), *case.iter("error")):
            failed[case.attrib["name"]] = (problem.text or "")[-2000:]
        for skip in case.iter("skipped"):
            # Of a whole file, only the text has the reason.
            reason = skip.attrib["message"] if case.attrib["classname"] else skip.text or ""
            skipped[case.attrib["name"]] = reason.rpartition("Skipped: ")[2].rstrip('")')
    passed = len(cases) - len(failed) - len(skipped)
    if skipped and not passed and not failed:
        result = "skipped"
    return {"result": result, "passed": passed, "failed": failed, "skipped": skipped}


def run_benchmark(settings: list[str], seconds: float) -> Json:
    usual = [
        "models=Qwen3-8B",
        "debug.skip_model_load=true",
        f"infer.load_threads={os.cpu_count()}",
    ]
    with TemporaryDirectory() as folder:
        figures = Path(folder, "figures.json")
        arguments = ["benchmarks/benchmark_gpu.py", f"--json={figures}", *usual, *settings]
        result, output = run(arguments, seconds)
        measured = json.loads(figures.read_text()) if figures.exists() else {}
    return {"result": result, "figures": measured, "output": output[-4000:]}


def summary(stage: Json) -> str:
    lines = [f"  failed: {name}" for name in stage.get("failed", ())]
    by_reason: dict[str, set[str]] = {}
    for name, reason in stage.get("skipped", {}).items():
        by_reason.setdefault(reason, set()).add(name.partition("[")[0])
    lines += [f"  skipped {', '.join(sorted(n))}: {reason}" for reason, n in by_reason.items()]
    lines += [f"  {line}" for line in stage.get("output", "").splitlines()[-6:]]
    count = f", with {stage['passed']} tests passing" if "passed" in stage else ""
    return "\n".join([f"{stage['result']} in {stage['seconds']} s{count}", *lines])


def main(settings: list[str]) -> int:
    deadline, interprets = time.monotonic() + SECONDS, os.environ.get("TRITON_INTERPRET") == "1"
    report: Json = {"version": VERSION, "machine": describe_machine(interprets), "stages": {}}
    print(json.dumps(report["machine"]))
    os.environ["TEST_ON_GPU"] = "" if interprets else "1"
    for name, work in STAGES.items():
        print(f"{name}: ", end="", flush=True)
        left = deadline - (began := time.monotonic())
        if left <= 0:
            stage: Json = {"result": "out of time"}
        elif isinstance(work, list):
            stage = run_tests([f"test/ops/gpu/{file}" for file in work], left)
        elif interprets:
            stage = {"result": "skipped", "output": "it needs a GPU"}
        else:
            stage = run_benchmark([*settings, *map("=".join, work.items())], left)
        report["stages"][name] = stage = stage | {"seconds": round(time.monotonic() - began)}
        print(summary(stage))
        REPORT.write_text(json.dumps(report, indent=1))
    print(f"The report is in {REPORT}.")
    return any(stage["result"] not in ("passed", "skipped") for stage in report["stages"].values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
