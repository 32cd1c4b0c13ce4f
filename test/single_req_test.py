"""Runs the prompts of the `request` group one at a time, greedily, and prints the answers."""

import sys
import time

import support.bootstrap  # noqa: F401
from chitu import LLM
from chitu.compat.command_line import parse_command_line
from chitu.utils.processes import run_command
from support.single_req import generate, save


def main(argv):
    config = parse_command_line(argv, "single_req_test.py", __doc__)
    with LLM(config) as llm:
        began = time.perf_counter()
        run, results = generate(llm, config)
        seconds = time.perf_counter() - began
    for result in results:
        print(f"> {result.prompt or f'({len(result.prompt_token_ids)} random tokens)'}")
        print(result.outputs[0].text, end="\n\n")
    count = sum(len(sample.tokens) for sample in run.samples)
    print(f"{count} tokens in {seconds:.2f} s: {count / seconds:.1f} tokens/s")
    if path := config.request.save_path:
        save(run, path)
        print(f"saved to {path}")


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
