"""What top-p sampling and a JSON schema cost beside greedy decoding, with 16 users.

The kinds take turns, as the machine's speed drifts. The schema asks for more than fits in the
output, so that every request makes as many tokens; jump-forward is off, or it would come out ahead.
"""

import statistics
import sys
import time
from dataclasses import replace

from chitu import LLM, SamplingParams, StructuredOutputsParams
from chitu.compat.command_line import parse_command_line
from chitu.utils.processes import run_command
from harness.settings import drafts_only_if_named

USERS, TOKENS, ROUNDS = 16, 64, 9
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "job": {"type": "string"},
    },
    "required": ["name", "age", "job"],
    "additionalProperties": False,
}
PEOPLE = StructuredOutputsParams(json={"type": "array", "items": PERSON, "minItems": 20})
KINDS = {
    "greedy": SamplingParams(max_tokens=TOKENS, temperature=0, ignore_eos=True),
    "top-p 0.9": SamplingParams(max_tokens=TOKENS, temperature=1, top_p=0.9, ignore_eos=True),
    "JSON schema": SamplingParams(max_tokens=TOKENS, temperature=0, structured_outputs=PEOPLE),
}


def main(argv: list[str]) -> None:
    config = drafts_only_if_named(parse_command_line(argv, "benchmark_sampling.py", __doc__))
    prompts = [f"The people of town number {user}, in JSON:" for user in range(USERS)]
    speeds: dict[str, list[float]] = {kind: [] for kind in KINDS}
    with LLM(replace(config, infer=replace(config.infer, jump_forward=False))) as llm:
        for _ in range(ROUNDS):
            for kind, params in KINDS.items():
                began = time.perf_counter()
                results = llm.generate(prompts, params)
                count = sum(len(result.outputs[0].token_ids) for result in results)
                speeds[kind].append(count / (time.perf_counter() - began))
    for kind, rounds in speeds.items():
        share = statistics.median(a / b for a, b in zip(rounds, speeds["greedy"], strict=True))
        print(f"{kind:12} {statistics.median(rounds):6.1f} tokens/s, {share:.1%} of greedy")


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
