"""What single_req_test.py and single_req_compare.py share: a run, and its file."""

import os
import random
from pathlib import Path

import msgspec

from chitu import SamplingParams
from chitu.checkpoint.hf import read_json
from chitu.config.schema import DType
from chitu.errors import ChituError

VERSION = 1
ALTERNATIVES = 32  # logprobs kept at each position
PROMPTS = [
    "Here is how a lighthouse works.",
    "def fibonacci(n):",
    "Question: a train covers 180 km in 2.5 hours. What is its average speed?\nAnswer:",
]


class Sample(msgspec.Struct):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[dict[int, float]]  # for each of `tokens`: its own, and the likeliest ones'

    def __post_init__(self):
        if not (self.prompt and self.tokens and all(self.logprobs)):
            raise ValueError("a sample is empty")
        if len(self.tokens) != len(self.logprobs):
            raise ValueError("tokens and logprobs differ in length")


class Run(msgspec.Struct):
    version: int
    model: str
    precision: DType
    samples: list[Sample]


def generate(llm, config):
    """The greedy run that the `request` group describes, and its results as the LLM gave them."""
    request, prompts = config.request, PROMPTS
    if request.prompt_tokens_len >= 0:
        prompts = [
            random.Random(config.infer.fixed_seed).choices(range(256), k=request.prompt_tokens_len)
        ]
    params = SamplingParams(
        temperature=0,
        max_tokens=request.max_new_tokens,
        frequency_penalty=request.frequency_penalty,
        logprobs=ALTERNATIVES,
    )
    results = [llm.generate([prompt], params)[0] for prompt in prompts]
    samples = [
        Sample(r.prompt_token_ids, r.outputs[0].token_ids, plain(r.outputs[0].logprobs))
        for r in results
    ]
    return Run(VERSION, config.models.name, config.precision, samples), results


def with_configured_eps(model):
    """transformers builds the two latent norms with 1e-6, whatever config.json says."""
    for name, module in model.named_modules():
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.variance_epsilon = model.config.rms_norm_eps
    return model


def plain(logprobs):
    return [{token: entry.logprob for token, entry in row.items()} for row in logprobs]


def save(run, path):
    path = Path(path).expanduser()
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(msgspec.json.encode(run))
        partial.replace(path)
    except OSError as error:
        raise ChituError(f"cannot write {path}: {error.strerror}") from None


def load(path):
    content = read_json(Path(path).expanduser())
    if (version := content.get("version")) != VERSION:
        raise ChituError(f"{path} has format version {version}, and this chitu reads {VERSION}")
    try:
        run = msgspec.convert(content, Run, str_keys=True)
    except msgspec.ValidationError as error:
        raise ChituError(f"{path} is not a saved run: {error}") from None
    if not run.samples:
        raise ChituError(f"{path} holds no samples")
    return run
