"""Forces one run's tokens on another, and compares their top logits position by position.

With request.compare_path, a saved run's tokens are forced on chitu. Without it, chitu's are forced
on transformers in float32. The exit status is 1 if any error exceeds request.tolerance.
"""

import sys
from importlib.util import find_spec

import support.bootstrap  # noqa: F401
from chitu import LLM, SamplingParams
from chitu.checkpoint import open_checkpoint
from chitu.compat.command_line import parse_command_line
from chitu.errors import ChituError
from chitu.utils.processes import run_command
from support.single_req import ALTERNATIVES, generate, load, plain, with_configured_eps

COMPARED = 5  # likeliest tokens of either side, at each position
TOLERANCES = {"float32": 1e-3, "float16": 0.1, "bfloat16": 0.75}


def force_on_chitu(config, samples):
    params = SamplingParams(max_tokens=0, prompt_logprobs=ALTERNATIVES)
    with LLM(config) as llm:
        results = llm.generate([sample.prompt + sample.tokens for sample in samples], params)
    return [
        plain(r.prompt_logprobs[len(s.prompt) :]) for s, r in zip(samples, results, strict=True)
    ]


def force_on_transformers(config, samples):
    import torch
    from transformers import AutoModelForCausalLM

    folder = open_checkpoint(config.models.location).hf_folder(weights=True)
    model = with_configured_eps(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    for sample in samples:
        with torch.no_grad():
            inputs = torch.tensor([sample.prompt + sample.tokens[:-1]])
            rows = model(inputs, logits_to_keep=len(sample.tokens)).logits[0].log_softmax(-1)
        yield [
            {token: float(row[token]) for token in [*row.topk(COMPARED).indices.tolist(), *ours]}
            for row, ours in zip(rows, sample.logprobs, strict=True)
        ]


def error(a, b):
    """Logits are compared as logprobs, which only a shift of them all leaves the same.

    A token that one side did not list counts as that side's least likely, which can only
    understate the error.
    """
    top = {token for side in (a, b) for token in sorted(side, key=side.get)[-COMPARED:]}
    return max(abs(a.get(t, min(a.values())) - b.get(t, min(b.values()))) for t in top)


def main(argv):
    config = parse_command_line(argv, "single_req_compare.py", __doc__)
    if against := config.request.compare_path:
        run = load(against)
        forced = force_on_chitu(config, run.samples)
    else:
        against = "transformers"
        if not find_spec(against):
            raise ChituError("install transformers, or give a saved run in request.compare_path")
        if config.debug.skip_model_load:
            raise ChituError("transformers can't load random weights: give request.compare_path")
        with LLM(config) as llm:
            run, _ = generate(llm, config)
        forced = force_on_transformers(config, run.samples)

    tolerance = config.request.tolerance
    if tolerance == "auto":
        tolerance = max(TOLERANCES[run.precision], TOLERANCES[config.precision])
    failures = 0
    for number, (sample, theirs) in enumerate(zip(run.samples, forced, strict=True)):
        errors = [error(a, b) for a, b in zip(sample.logprobs, theirs, strict=True)]
        past = [position for position, value in enumerate(errors) if not value <= tolerance]
        failures += len(past)
        print(
            f"prompt {number}: {len(errors)} positions, mean error {sum(errors) / len(errors):.2g},"
            f" worst {max(errors):.2g} at {errors.index(max(errors))}"
            + (f", first past the tolerance at {past[0]}" if past else "")
        )
    if failures:
        sys.exit(f"FAILED: {failures} positions differ from {against} by more than {tolerance:g}")
    print(f"passed: every position is within {tolerance:g} of {against}")


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
