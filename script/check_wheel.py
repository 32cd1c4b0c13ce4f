#!/usr/bin/env python3
"""Installs the wheels of dist/ as users would, outside the clone, and serves a model from each.

It needs uv, which downloads the Pythons that it can't find, and two builds of torch.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

ROOT = Path(__file__).resolve().parents[1]
MODEL = "SmolLM2-135M-Instruct"
QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
PATIENCE = 600  # seconds, with the model's download


def declared() -> tuple[str, str, str]:
    """The oldest and newest Python that pyproject.toml allows, and the oldest torch."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    first, beyond = re.findall(r"3\.(\d+)", project["requires-python"])
    [torch] = [each for each in project["dependencies"] if each.startswith("torch>=")]
    return f"3.{first}", f"3.{int(beyond) - 1}", torch.replace(">=", "==")


def wheel(tag: str) -> Path:
    """By its path, as the chitu on PyPI is another project."""
    if len(found := list(ROOT.glob(f"dist/chitu-*-{tag}-*.whl"))) != 1:
        sys.exit(f"dist/ has {len(found)} wheels for {tag}: empty it and run script/build_wheel.sh")
    return found[0]


def uv(*arguments: str | Path, folder: Path) -> None:
    tools = {"UV_TOOL_DIR": str(folder / "tools"), "UV_TOOL_BIN_DIR": str(folder / "bin")}
    subprocess.run(["uv", "--quiet", *arguments], cwd=folder, env=os.environ | tools, check=True)


def make_environment(folder: Path, python: str, *packages: str | Path) -> None:
    uv("venv", "--python", python, folder, folder=folder.parent)
    uv("pip", "install", "--python", folder, *packages, folder=folder)


def bare_variables(folder: Path) -> dict[str, str]:
    """The PATH holds no compiler, and nothing else points to other kernels."""
    ours = ("CHITU_", "PYTHON", "CC", "CXX", "LD_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return kept | {"PATH": str(folder / "bin")}


def answer(server: subprocess.Popen[bytes], port: int) -> str:
    body = json.dumps(QUESTION | {"temperature": 0, "max_tokens": 16}).encode()
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    request = Request(url, body, {"Content-Type": "application/json"})
    deadline = time.monotonic() + PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), build_opener(ProxyHandler({})).open(request, timeout=60) as reply:
            return str(json.load(reply)["choices"][0]["message"]["content"])
        time.sleep(0.5)  # it is still loading
    return ""


def serve(folder: Path) -> tuple[str, str]:
    """The answer and the log."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [f"{folder}/bin/chitu", "serve", MODEL, "infer.device=cpu", f"serve.port={port}"]
    with (
        (log := folder / "serve.log").open("w") as output,
        subprocess.Popen(
            command, cwd=folder, env=bare_variables(folder), stdout=output, stderr=output
        ) as server,
    ):
        try:
            text = answer(server, port)
        finally:
            server.terminate()
    return text, log.read_text()


def run_readme(folder: Path) -> tuple[str, str]:
    """Its library example, typed in the clone, whose sources hide the installed package."""
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    example = re.sub(r'LLM\("[^"]+"', f'LLM("{MODEL}"', example)
    example = example.replace("SamplingParams(", "SamplingParams(temperature=0, ")
    variables = bare_variables(folder) | {"CUDA_VISIBLE_DEVICES": ""}
    command = [f"{folder}/bin/python", "-c", example]
    ran = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    return ran.stdout, ran.stderr


def report(name: str, text: str, log: str) -> bool:
    kernels = re.search(r"native CPU kernels: (\w+)", log)
    if not (kernels and "Paris" in text):
        print(f"FAILED {name}: {text!r}\n{log}", flush=True)
        return False
    print(f"passed {name}, on {kernels[1]}: {text.strip()!r}", flush=True)
    return True


def main() -> None:
    oldest, newest, torch = declared()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--oldest", default=oldest, metavar="PYTHON", help="a version or a path")
    parser.add_argument("--newest", default=newest, metavar="PYTHON", help="a version or a path")
    args = parser.parse_args()
    for_oldest, for_later = wheel(f"cp{oldest.replace('.', '')}"), wheel("abi3")
    with tempfile.TemporaryDirectory(prefix="chitu-wheel-") as scratch:
        old, new, tool = (Path(scratch, name) for name in ("oldest", "newest", "tool"))
        make_environment(old, args.oldest, for_oldest, torch)
        passed = [report(f"Python {args.oldest} with {torch}", *serve(old))]
        make_environment(new, args.newest, for_later)
        passed.append(report(f"Python {args.newest} with the newest torch", *serve(new)))
        passed.append(report("the README's example, in the clone", *run_readme(new)))
        tool.mkdir()
        uv("tool", "install", "--python", args.newest, for_later, folder=tool)
        passed.append(report("uv tool install", *serve(tool)))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
