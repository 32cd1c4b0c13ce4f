"""Decides whether a model takes images here, and sizes and loads its vision tower."""

import logging
from collections import deque
from math import isqrt
from typing import NamedTuple

import msgspec
import torch

from chitu.checkpoint import open_checkpoint
from chitu.config.schema import Config
from chitu.engine.model import UnloadedModel
from chitu.errors import ChituError
from chitu.models.base import Decoder
from chitu.models.towers import TOWERS, Tower
from chitu.ops.reference import Ops
from chitu.protocol.messages import TEXT_ONLY
from chitu.scheduler.images import TowerCosts
from chitu.weights.formats import QuantConfig
from chitu.weights.loader import CheckpointReader, RandomReader, Weights, load, resolve
from chitu.weights.source import WeightReader
from chitu.weights.tensors import open_tensors

log = logging.getLogger(__name__)


def build_tower(config: Config, unloaded: UnloadedModel) -> Tower | str:
    """The model's tower, with its weights declared, or else why it takes no images."""
    raw, infer, model = unloaded.architecture, config.infer, unloaded.model
    kind = config.models.type or raw.get("model_type")
    if not raw.get("vision_config") or raw.get("miniature"):
        return TEXT_ONLY
    if kind not in TOWERS:
        return f"of the model type {kind}, only the language model is implemented"
    if not infer.max_images:
        return "infer.max_images is 0"
    if config.skip_preprocess:
        return "a preprocessed checkpoint has no vision tower"
    try:
        tower = TOWERS[kind](model.ops, raw, model.hidden_size, infer.max_image_tokens)
    except msgspec.ValidationError as error:
        return f"its vision tower is not supported: {error}"
    for matrix in tower.parameters.matrices:
        matrix.role = "plain"
    return tower


class TowerNeeds(NamedTuple):
    weights: int = 0  # bytes on a rank
    working: int = 0  # likewise
    rows: int = 0  # that a step may go over its budget by


def tower_needs(config: Config, unloaded: UnloadedModel) -> TowerNeeds:
    tower, model = build_tower(config, unloaded), unloaded.model
    if isinstance(tower, str):
        return TowerNeeds()
    most = tower.spec.max_tokens
    rows = most if tower.spec.bidirectional else 0
    if model.ranks.group("pp").index:
        return TowerNeeds(rows=rows)
    # What running requests hold may all be new, beside what is cached.
    features = 2 * _kept_tokens(tower) * tower.depth * model.hidden_size
    weights = _resolved(tower, _random_reader(config, unloaded, tower), unloaded)
    return TowerNeeds(weights.size, 4 * (most * tower.working_width + features), rows)


def tower_costs(model: Decoder, tower: Tower, *, caches: bool) -> TowerCosts:
    """By multiplications on a rank. A rough figure will do, as the budget follows the real time.

    Dense or with experts, a token meets about 12 × hidden size² weights in a layer.
    """
    token = 12 * model.hidden_size**2 * len(model.stack.layers) / model.ranks.layout.tp
    encoder, patches, kept = tower.encoder, tower.merge**2, _kept_tokens(tower)
    return TowerCosts(
        layers=encoder.depth,
        per_token=patches * encoder.row_products / token,
        per_pair=patches**2 * encoder.pair_products / token,
        held_tokens=kept,
        cached_tokens=kept if caches else 0,
    )


def load_tower(config: Config, unloaded: UnloadedModel) -> Tower | str:
    """Like `build_tower`, and loads it on the first stage. Without it, text is still served."""
    tower, model = build_tower(config, unloaded), unloaded.model
    if not isinstance(tower, str) and not model.ranks.group("pp").index:
        try:
            if tower.depth - 1 > len(model.stack.layers):
                raise ChituError(f"the first pipeline stage needs {tower.depth - 1} layers")
            weights = _open(config, unloaded, tower)
        except ChituError as error:
            tower = f"its vision tower can't be used: {error}"
        else:
            load(weights, model.ops, unloaded.precision, config.infer.load_threads)
            if config.infer.device == "cuda" and config.infer.full_warmup:
                _warm_up(tower, model.ops, unloaded.precision.dtype)
    if isinstance(tower, str) and tower != TEXT_ONLY:
        log.log(
            logging.WARNING if config.infer.max_images else logging.INFO, "no images: %s", tower
        )
    return tower


def _kept_tokens(tower: Tower) -> int:
    """Whose embeddings are kept, as a cache hit stops short of an image's end if a page does."""
    return max(2 * tower.spec.max_tokens, 2048)


def _warm_up(tower: Tower, ops: Ops, dtype: torch.dtype) -> None:
    """A GPU picks its kernels by size, so a tower of any shape reads ever smaller images."""
    spec, most = tower.spec, isqrt(tower.spec.max_tokens)
    sides = [spec.cell * (most >> power) for power in range(most.bit_length())]
    for side in [spec.side] if spec.side else sides:
        deque(tower(ops.device.zeros((3, side, side), torch.float32), dtype), maxlen=0)


def _open(config: Config, unloaded: UnloadedModel, tower: Tower) -> Weights:
    if config.debug.skip_model_load:
        return _resolved(tower, _random_reader(config, unloaded, tower), unloaded)
    checkpoint = open_checkpoint(config.models.location, config.models.load_format)
    stored = tower.adapt(open_tensors(checkpoint))
    stored = {name: tensor for name, tensor in stored.items() if name.startswith(tower.prefixes)}
    reader = CheckpointReader(stored, QuantConfig.of(unloaded.architecture), tower.parameters)
    weights = _resolved(tower, reader, unloaded)
    reader.check_all_taken()
    return weights


def _random_reader(config: Config, unloaded: UnloadedModel, tower: Tower) -> WeightReader:
    quant_config, dtype = QuantConfig.of(unloaded.architecture), unloaded.precision.dtype
    return RandomReader(quant_config, tower.parameters, dtype, config.infer.fixed_seed)


def _resolved(tower: Tower, reader: WeightReader, unloaded: UnloadedModel) -> Weights:
    return resolve(tower.parameters, reader, unloaded.precision).held_in(unloaded.precision)
