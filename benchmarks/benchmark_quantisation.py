"""How far each low-bit format moves a model's predictions: KL divergence from bfloat16.

The text is the model's own seeded answers to a few questions. For scale, transformers runs the same
text with Q8_0-style rounding: a float16 scale for every 32 weights, and for every 32 inputs.
"""

import sys
from dataclasses import replace

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from chitu import LLM, SamplingParams
from chitu.checkpoint import open_checkpoint
from chitu.compat.command_line import parse_command_line
from chitu.config.schema import Config
from chitu.distributed.group import Ranks
from chitu.engine.memory import plan_memory
from chitu.engine.model import open_model
from chitu.models.builder import BuildContext
from chitu.ops.select import select_cpu_ops
from chitu.ops.types import Batch
from chitu.protocol.step import PageTableUpdate, Step
from chitu.runner.kv_cache import KVCache
from chitu.utils.machine import cpu_budget, memory_budget
from chitu.utils.processes import run_command
from chitu.weights.loader import load

QUESTIONS = [
    "Explain how vaccines work.",
    "Write a Python function that merges two sorted lists.",
    "Tell a short story about a lighthouse keeper.",
    "What caused the French Revolution?",
    "A shop sells pens at 3 for $2. What do 27 cost? Show your steps.",
    "Give me a recipe for lentil soup.",
    "Write an email that asks for a deadline to be moved.",
    "Compare TCP and UDP.",
]


def chitu_logprobs(config: Config, texts: list[list[int]]) -> tuple[Tensor, int]:
    """At every position of every text; and the bytes of the weights."""
    ops = select_cpu_ops(config.infer.attn_type, [[]] * cpu_budget().amount)
    opened = open_model(BuildContext(ops, config, Ranks()))
    model, plan = opened.model, plan_memory(config, opened, memory_budget())
    load(opened.weights, ops, opened.precision, config.infer.load_threads)
    for rotary in model.rotaries:
        rotary.tabulate(plan.layout.max_seq_len, opened.precision.dtype)
    kv_cache = KVCache(ops.device, model.states, plan.layout, 1, plan.cache_dtype)
    pages = list(range(max(map(len, texts)) // plan.layout.page_size + 1))
    kv_cache.prepare(
        Step(pages=[PageTableUpdate(g, 0, 0, pages) for g in range(len(plan.layout.groups))])
    )
    rows = []
    for text in texts:
        inputs = torch.tensor([text, range(len(text)), [0] * len(text)], dtype=torch.int32)
        rows.append(model.logits(model.forward(Batch(*inputs, kv_cache.caches))).log_softmax(1))
    return torch.cat(rows), plan.weights


def q8_0(x: Tensor) -> Tensor:
    groups = x.unflatten(-1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return ((groups / scales).round() * scales.half()).flatten(-2)


@torch.no_grad()
def q8_0_logprobs(config: Config, texts: list[list[int]]) -> dict[str, Tensor]:
    folder = open_checkpoint(config.models.location).hf_folder(weights=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def run() -> Tensor:
        return torch.cat([model(torch.tensor([text])).logits[0].log_softmax(1) for text in texts])

    for weights in model.parameters():
        if weights.dim() > 1:
            weights.copy_(q8_0(weights))
    weights_only = run()
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: q8_0(inputs[0]))
    return {"Q8_0-style": run(), "Q8_0-style, weights only": weights_only}


def main(argv: list[str]) -> None:
    config = parse_command_line(argv, "benchmark_quantisation.py", __doc__)
    with LLM(config) as llm:
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        results = llm.chat(chats, SamplingParams(temperature=0.8, seed=0, max_tokens=256))
    texts = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    base, size = chitu_logprobs(config, texts)
    print(f"{len(base)} positions; {size / 1e6:.0f} MB of weights in {config.precision}")

    def report(name: str, other: Tensor, size: str = "") -> None:
        divergence = (base.exp() * (base - other)).sum(1).mean()
        same = (base.argmax(1) == other.argmax(1)).float().mean()
        print(f"{name:26} KL {divergence:.5f}  same top token {same:.1%}  {size}", flush=True)

    variants = {f"quant={q}": replace(config, quant=q) for q in ("int8", "fp8", "int4", "mxfp4")}
    variants["FP8 cache"] = replace(config, infer=replace(config.infer, kv_cache_dtype="fp8_e4m3"))
    for name, variant in variants.items():
        logprobs, size = chitu_logprobs(variant, texts)
        report(name, logprobs, f"{size / 1e6:.0f} MB")
    torch.set_num_threads(cpu_budget().amount)
    for name, logprobs in q8_0_logprobs(config, texts).items():
        report(name, logprobs)


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
