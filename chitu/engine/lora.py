"""Builds what serves LoRA adapters on one rank."""

from collections.abc import Callable
from typing import cast

from chitu.config.layout import Layout, with_layout
from chitu.config.schema import Config
from chitu.distributed.group import Ranks
from chitu.engine.model import UnloadedModel
from chitu.errors import ChituError
from chitu.models.base import Decoder
from chitu.models.builder import BuildContext
from chitu.models.registry import build_model
from chitu.ops.reference import Ops
from chitu.runner.graph import Graph
from chitu.runner.lora import LoraOps, LoraRunner
from chitu.weights.lora import LoraWeights, adaptable, lora_bytes
from chitu.weights.parameters import MatrixParameter


def adapter_bytes(config: Config, unloaded: UnloadedModel) -> int:
    infer, model = config.infer, unloaded.model
    if not infer.lora_slots:
        return 0
    if infer.dp_size > 1 and model.has_experts:
        raise ChituError("LoRA adapters on a model with experts need infer.dp_size=1")
    return lora_bytes(
        _adaptable(model), infer.lora_slots, infer.lora_rank, unloaded.precision.dtype
    )


def build_lora_runner(
    config: Config, unloaded: UnloadedModel, max_rows: int, graph_of: Callable[[Decoder], Graph]
) -> LoraRunner:
    """The model is loaded. `graph_of` records a model's forward pass."""
    infer, model, architecture = config.infer, unloaded.model, unloaded.architecture
    whole = build_model(architecture, BuildContext(Ops(), with_layout(config, Layout()), Ranks()))
    sizes = (infer.lora_slots, infer.lora_rank, unloaded.precision.dtype)
    weights = LoraWeights.empty(model.ops, _adaptable(model), _adaptable(whole), *sizes)
    ops = LoraOps(model.ops, max_rows)
    ops.adapters = {matrix.value: slots for matrix, slots in weights.slots.items()}
    twin = build_model(architecture, BuildContext(cast(Ops, ops), config, model.ranks))
    twin.share_weights(model)
    return LoraRunner(weights, ops, graph_of(model), graph_of(twin))


def _adaptable(model: Decoder) -> list[MatrixParameter]:
    return adaptable(model.parameters, model.mtp.prefix if model.mtp else None)
