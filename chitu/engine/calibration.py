"""Runs a model on a short built-in text, and measures the inputs of each matrix for quant=int4.

All of the text goes through in one step, so a matrix is needed only once. It is read at that moment
and then dropped, and so a model of any size can be measured.
"""

import logging
import random
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from torch import Tensor

from chitu.checkpoint import open_checkpoint
from chitu.checkpoint.base import Checkpoint
from chitu.config.schema import Config, InferConfig
from chitu.distributed.group import Ranks
from chitu.errors import ChituError
from chitu.models.base import Decoder
from chitu.models.builder import BuildContext
from chitu.models.registry import build_model
from chitu.ops.cpu.builds import chosen_build
from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.reference import Ops
from chitu.ops.types import Batch, Matrix
from chitu.runner.kv_cache import KVCache, unshared_layout
from chitu.utils.machine import cpu_budget
from chitu.utils.progress import progress
from chitu.weights.formats import QuantConfig
from chitu.weights.int4 import Target
from chitu.weights.int4_cache import cache_folder, searched
from chitu.weights.loader import CheckpointReader, resolve
from chitu.weights.precision import Precision
from chitu.weights.source import Source
from chitu.weights.tensors import open_tensors

log = logging.getLogger(__name__)

Chat = list[dict[str, str]]  # messages, as a chat template takes them

_TEXT = Path(__file__).with_suffix(".toml")
_MOST_SEARCH_THREADS = 16  # they share the interpreter's lock between torch's calls
_PRIOR_ROWS = 8  # an expert's own inputs are averaged with this many of its layer's usual ones


def search_int4(
    targets: Mapping[str, Target], config: Config, checkpoint: Checkpoint
) -> dict[str, Source]:
    """The targets, fitted to this model's inputs: from the user's cache folder, if it has them."""
    wanted = config.infer.num_threads
    threads = cpu_budget().amount if wanted == "auto" else wanted
    measure = partial(measure_importance, config, checkpoint, threads)
    folder, torch_threads = cache_folder(checkpoint, config.models), torch.get_num_threads()
    torch.set_num_threads(1)  # or their number would decide the order of its sums
    try:
        return searched(targets, folder, measure, min(threads, _MOST_SEARCH_THREADS))
    finally:
        torch.set_num_threads(torch_threads)


def measure_importance(config: Config, checkpoint: Checkpoint, threads: int) -> dict[str, Tensor]:
    """The mean square of each input, by the name of a checkpoint's matrix.

    It runs the whole model on the CPU with fixed settings, so no layout or device changes it.
    """
    ops, architecture = _streaming_ops(threads), checkpoint.settled_config()
    settings = Config(models=config.models, infer=InferConfig(device="cpu", mla_absorb="none"))
    model = build_model(architecture, BuildContext(ops, settings, Ranks()))
    stored = model.adapt(open_tensors(checkpoint))
    reader = CheckpointReader(stored, QuantConfig.of(architecture), model.parameters)
    weights = resolve(model.parameters, reader, Precision(torch.bfloat16, keep=True))
    for vector, value in weights.vectors.items():
        vector.set(value, value.device)
    texts = [text[: model.context] for text in _tokenize(config, model.vocab_size)]
    log.info("calibrating on %d tokens", sum(map(len, texts)))
    inputs: dict[str, _Inputs] = {}
    with progress("calibrating", len(weights.matrices), " matrices") as advance:
        for matrix, source in weights.matrices.items():
            [shard] = matrix.shards
            seen = inputs.setdefault(shard.name, _Inputs(torch.zeros(matrix.shape[1])))
            bias = matrix.bias.value if matrix.bias else None
            matrix.value = cast(Matrix, _StreamedMatrix(ops, source, bias, seen, advance))
        hidden = run_once(model, texts, settings.infer, torch.float32, torch.bfloat16)
    assert model.head
    inputs[model.head.table.name].add(hidden[:, : model.hidden_size])
    return _mean_squares(inputs)


def run_once(
    model: Decoder,
    texts: Sequence[Sequence[int]],
    infer: InferConfig,
    dtype: torch.dtype,
    cache_dtype: torch.dtype,
) -> Tensor:
    """The output for every token of every text, from one step with a KV cache of its own."""
    longest, size = max(map(len, texts)), infer.page_tokens(model.snapshots)
    for rotary in model.rotaries:
        rotary.tabulate(longest, dtype)
    layout = unshared_layout(model.states, len(texts), longest, size)
    cache = KVCache.unshared(model.ops, model.states, layout, cache_dtype)
    rows = [(token, at, slot) for slot, text in enumerate(texts) for at, token in enumerate(text)]
    tokens, positions, slots = torch.tensor(rows, dtype=torch.int32).T.contiguous()
    return model.forward(Batch(tokens, positions, slots, cache.caches))


@dataclass
class _Inputs:
    squares: Tensor  # summed over the rows
    rows: int = 0

    def add(self, x: Tensor) -> None:
        for part in x.split(64):  # its squares stay in the processor's cache
            self.squares += part.square().sum(0)
        self.rows += len(x)


@dataclass
class _StreamedMatrix:
    """Is used as the reference ops' matrix is, but reads its own weights for each product."""

    ops: Ops
    source: Source
    bias: Tensor | None
    inputs: _Inputs
    advance: Callable[[int], object]

    @property
    def outputs(self) -> int:
        return self.source.shape[0]

    def rows(self, index: Tensor) -> Tensor:
        return torch.cat([self.source.floats(slice(row, row + 1)) for row in index.tolist()])

    def __call__(self, x: Tensor) -> Tensor:
        if isinstance(self.ops, _StreamingCpuOps):
            return self.ops.linear(x, [self])
        return self.ops.linear(x, [self.load_for(x)])

    def load_for(self, x: Tensor) -> Any:
        """Notes these inputs, and gives the back end's own matrix."""
        self.inputs.add(x)
        self.advance(1)
        source = self.source
        matrix = self.ops.matrix(source.shape, source.encoding, torch.bfloat16, self.bias)
        for rows in source.pieces():
            matrix.write_rows(rows.start, source.read(rows))
        return matrix


class _StreamingCpuOps(CpuOps):
    # The reference's forms of these reach the weights through a matrix's own methods.
    embed, experts, linear_by_head = Ops.embed, Ops.experts, Ops.linear_by_head

    def linear(self, x: Tensor, matrices: Sequence[Any], *how: Any, **options: Any) -> Tensor:
        return super().linear(x, [matrix.load_for(x) for matrix in matrices], *how, **options)


def _streaming_ops(threads: int) -> Ops:
    try:
        return _StreamingCpuOps(chosen_build(), [[]] * threads)
    except ImportError:
        log.warning("there are no native kernels, so calibrating is several times slower")
        return Ops()


def _mean_squares(inputs: dict[str, _Inputs]) -> dict[str, Tensor]:
    """An expert that got few tokens, or none, is taken to be like the others of its layer."""
    layers: dict[str, _Inputs] = {}
    usual = {}
    for name, seen in inputs.items():
        blank = _Inputs(torch.zeros_like(seen.squares))
        usual[name] = layer = layers.setdefault(re.sub(r"experts\.\d+", "experts", name), blank)
        layer.squares += seen.squares
        layer.rows += seen.rows
    result = {}
    for name, seen in inputs.items():
        prior = usual[name].squares / usual[name].rows if usual[name].rows else 1.0
        result[name] = (seen.squares + _PRIOR_ROWS * prior) / (seen.rows + _PRIOR_ROWS)
        if not result[name].isfinite().all():
            raise ChituError(f"the inputs of {name} are not finite: the checkpoint is damaged")
    return result


def read_chats() -> list[Chat]:
    chats = tomllib.loads(_TEXT.read_text("utf-8"))["chats"]
    return [[{"role": role, "content": text} for role, text in chat.items()] for chat in chats]


def _tokenize(config: Config, vocab_size: int) -> list[list[int]]:
    chats = read_chats()
    checkpoint = open_checkpoint(config.models.tokenizer_path or config.models.location)
    try:
        tokenizer = checkpoint.tokenizer()
    except ChituError:
        log.warning("%s has no tokenizer.json, so calibrating uses random tokens", checkpoint)
        return [random.Random(seed).choices(range(vocab_size), k=128) for seed in range(len(chats))]
    texts = _through_template(checkpoint, chats)
    plain = ["\n\n".join(message["content"] for message in chat) for chat in chats]
    encoded = [tokenizer.encode(text, add_special_tokens=not texts) for text in texts or plain]
    return [[token for token in each.ids if token < vocab_size] for each in encoded]


def _through_template(checkpoint: Checkpoint, chats: list[Chat]) -> list[str] | None:
    """The front end's renderer can't serve here: it shows today's date, and obeys the settings."""
    if not (source := checkpoint.chat_template()):
        return None
    variables = {
        key: value["content"] if isinstance(value, dict) and "content" in value else value
        for key, value in checkpoint.tokenizer_config().items()
        if key.endswith("_token")
    } | {"strftime_now": date(2025, 1, 1).strftime, "add_generation_prompt": False, "tools": None}
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols]
    )
    try:  # {% generation %} only marks the assistant's words for training
        template = jinja.from_string(re.sub(r"(\{%-?\s*(end)?)generation\b", r"\1with", source))
        return [template.render(variables, messages=chat) for chat in chats]
    except Exception as error:  # a template is a program: it may raise anything
        log.warning("calibrating on plain text, as the chat template failed: %s", error)
        return None
