"""From a config to a model and the sources of its weights."""

import logging
import time
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from chitu.checkpoint import architecture_at_hand, open_checkpoint
from chitu.checkpoint.base import Checkpoint
from chitu.checkpoint.pooling import Dense, pipeline_of, stage_checkpoint
from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.models.base import Decoder
from chitu.models.builder import BuildContext
from chitu.models.registry import build_model, find_family
from chitu.ops.encoding import FLOATS, Encoding
from chitu.weights import preprocessed
from chitu.weights.early import EarlyWeights
from chitu.weights.formats import QuantConfig, check_format
from chitu.weights.int4 import Int4Reader
from chitu.weights.loader import (
    CheckpointReader,
    RandomReader,
    Weights,
    load,
    resolve,
    with_draft_layer,
)
from chitu.weights.precision import Precision
from chitu.weights.source import WeightReader
from chitu.weights.tensors import open_tensors

log = logging.getLogger(__name__)

_REPEATED_SCALES = Encoding("float8_e4m3fn", 128)  # FP8 blocks that lack their height


@dataclass(frozen=True)
class UnloadedModel:
    architecture: dict[str, Any]
    model: Decoder
    portable: Weights  # for any device, and so for a preprocessed checkpoint
    precision: Precision
    draft: "UnloadedModel | None" = None  # under infer.drafter=model

    @cached_property
    def weights(self) -> Weights:
        return self.portable.held_in(self.precision)


def imagine_model(architecture: dict[str, Any], target: BuildContext) -> UnloadedModel:
    """With random weights, in the formats that the checkpoint is likely to have."""
    config = target.settings
    target = replace(target, pipeline=pipeline_of(config, architecture, imagined=True))
    model, quant_config = build_model(architecture, target), QuantConfig.of(architecture)
    precision = Precision.of(config, quant_config)
    stated = getattr(torch, str(architecture.get("dtype") or architecture.get("torch_dtype")), None)
    dtype = stated if stated in FLOATS else torch.float32
    reader: WeightReader
    reader = RandomReader(quant_config, model.parameters, dtype, config.infer.fixed_seed)
    if precision.quant == "int4":  # noise has nothing to calibrate for
        reader = Int4Reader(reader, model.parameters)
    weights = resolve(model.parameters, reader, precision)
    return UnloadedModel(architecture, model, weights, precision)


def open_model(target: BuildContext) -> UnloadedModel:
    """Downloads the checkpoint if need be, and checks that it has just the tensors it should."""
    config = target.settings
    if (config.debug.skip_model_load or config.debug.miniature) and not config.skip_preprocess:
        log.warning("the weights are random, so the text means nothing")
        return imagine_model(architecture_at_hand(config), target)
    checkpoint = open_checkpoint(config.models.location, config.models.load_format)
    find_family(checkpoint.config(), config.models.type)  # before any complaint about its format
    check_format(checkpoint)
    draft = _open_mtp_path(config)
    architecture = checkpoint.config() if config.skip_preprocess else checkpoint.settled_config()
    target = replace(target, pipeline=pipeline_of(config, architecture))
    model, quant_config = build_model(architecture, target), QuantConfig.of(architecture)
    precision = Precision.of(config, quant_config)
    if config.skip_preprocess:
        weights = preprocessed.open_preprocessed(
            model.parameters, config, checkpoint, target.ranks.rank
        )
        encodings = {source.encoding for source in weights.matrices.values()}
        if precision.on_gpu and quant_config.quant and _REPEATED_SCALES in encodings:
            log.warning("%s repeats its FP8 scales, which is slow: preprocess it again", checkpoint)
    else:
        weights = _open_published(config, checkpoint, draft, model, quant_config, precision)
    return UnloadedModel(architecture, model, weights, precision)


def load_weights(
    config: Config, unloaded: UnloadedModel, positions: int, early: EarlyWeights | None = None
) -> None:
    began, model, precision = time.perf_counter(), unloaded.model, unloaded.precision
    load(unloaded.weights, model.ops, precision, config.infer.load_threads, early)
    for rotary in model.rotaries:
        rotary.tabulate(positions, torch.float32 if config.use_float32_rotary else precision.dtype)
    log.info("loaded the weights in %.1f s", time.perf_counter() - began)


def _open_mtp_path(config: Config) -> Checkpoint | None:
    """The checkpoint of the MTP layer, checked before any weights are downloaded."""
    if not config.infer.mtp_path or config.skip_preprocess:
        return None
    draft = open_checkpoint(config.infer.mtp_path)
    if draft.has_config():  # a layer by itself needs none
        check_format(draft)
    return draft


def _open_published(
    config: Config,
    checkpoint: Checkpoint,
    draft: Checkpoint | None,
    model: Decoder,
    quant_config: QuantConfig,
    precision: Precision,
) -> Weights:
    if checkpoint.extra_files(preprocessed.FILE.format("*")):
        raise ChituError(f"{checkpoint} holds preprocessed weights: add skip_preprocess=true")
    stored = model.adapt(open_tensors(checkpoint))
    for stage in model.pooler.pipeline.stages if model.pooler else ():
        if isinstance(stage, Dense):
            own = open_tensors(stage_checkpoint(checkpoint, stage))
            stored |= {f"{stage.path}.{name}": tensor for name, tensor in own.items()}
    if model.mtp:
        prefix = model.mtp.prefix
        if draft:
            tensors, is_gguf = open_tensors(draft), "gguf" in checkpoint.config()
            if is_gguf != (draft.has_config() and "gguf" in draft.config()):
                raise ChituError("the model and infer.mtp_path must both be GGUF files, or neither")
            stored = with_draft_layer(stored, model.adapt(tensors) if is_gguf else tensors, prefix)
        elif not any(name.startswith(prefix) for name in stored):
            raise ChituError(
                f"the checkpoint lacks its MTP layer ({prefix}*): give one in infer.mtp_path, "
                "or use infer.drafter=ngram"
            )
    reader = CheckpointReader(stored, quant_config, model.parameters)
    weights = resolve(model.parameters, reader, precision)
    reader.check_all_taken()
    if precision.quant == "int4" and model.pooler:
        raise ChituError(
            "quant=int4 is calibrated on generated text: use quant=int8 for this model"
        )
    if precision.quant == "int4":
        from chitu.engine.calibration import search_int4  # it imports Jinja, which is slow

        int4 = Int4Reader(reader, model.parameters)
        # The MTP layer is only rounded: it may be another checkpoint's, and its drafts are checked.
        mtp = model.mtp.prefix if model.mtp else ()
        targets = {name: each for name, each in int4.targets.items() if not name.startswith(mtp)}
        int4.searched = search_int4(targets, config, checkpoint)
        weights = resolve(model.parameters, int4, precision)

    found = stored.get(model.embedding.table.name) if model.embedding else None
    if found and found.dtype in FLOATS and found.dtype != precision.dtype and not precision.quant:
        action = (
            "keeping them" if precision.keep else "converting them (see keep_dtype_in_checkpoint)"
        )
        log.warning(
            f"weights are {found.dtype}, not {precision.dtype}: {action}".replace("torch.", "")
        )
    return weights
