"""From a config to a model and the sources of its weights."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from chitu.checkpoint.architecture import architecture_at_hand
from chitu.checkpoint.hf import fetch_metadata, fetch_weights, read_architecture, refuse_adapter
from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.models.base import Decoder
from chitu.models.builder import BuildContext
from chitu.models.registry import build_model
from chitu.ops.encoding import FLOATS
from chitu.weights import preprocessed
from chitu.weights.loader import (
    CheckpointReader,
    Precision,
    RandomReader,
    Weights,
    resolve,
    with_draft_layer,
)
from chitu.weights.scheme import QuantConfig, check_readable
from chitu.weights.tensors import open_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UnloadedModel:
    model: Decoder
    weights: Weights
    precision: Precision


def imagine_model(architecture: dict[str, Any], target: BuildContext) -> UnloadedModel:
    """With random weights, in the formats that the checkpoint is likely to have."""
    config = target.settings
    model, scheme = build_model(architecture, target), QuantConfig.of(architecture)
    precision = Precision.of(config, scheme)
    stated = getattr(torch, str(architecture.get("dtype") or architecture.get("torch_dtype")), None)
    dtype = stated if stated in FLOATS else torch.float32
    checkpoint = RandomReader(scheme, model.parameters, dtype, config.infer.fixed_seed)
    weights = resolve(model.parameters, checkpoint, precision)
    return UnloadedModel(model, weights.held_in(precision), precision)


def open_model(target: BuildContext) -> UnloadedModel:
    """Downloads the checkpoint if need be, and checks that it has just the tensors it should."""
    config = target.settings
    if (config.debug.skip_model_load or config.debug.miniature) and not config.skip_preprocess:
        log.warning("the weights are random, so the text means nothing")
        return imagine_model(architecture_at_hand(config), target)
    _check_before_download(config)
    folder = fetch_weights(config.models.location, config.models.load_format)
    architecture = read_architecture(folder)
    model, scheme = build_model(architecture, target), QuantConfig.of(architecture)
    precision = Precision.of(config, scheme)
    if config.skip_preprocess:
        path = folder / preprocessed.FILE.format(target.ranks.rank)
        weights = preprocessed.open_preprocessed(model.parameters, config, path)
    else:
        weights = _open_published(folder, model, scheme, precision, config)
    return UnloadedModel(model, weights.held_in(precision), precision)


def _check_before_download(config: Config) -> None:
    check_readable(fetch_metadata(config.models.location))
    if config.infer.mtp_path and not config.skip_preprocess:
        refuse_adapter(draft := fetch_metadata(config.infer.mtp_path))
        if (draft / "config.json").is_file():  # a layer by itself needs none
            check_readable(draft)


def _open_published(
    folder: Path, model: Decoder, scheme: QuantConfig, precision: Precision, config: Config
) -> Weights:
    if any(folder.glob(preprocessed.FILE.format("*"))):
        raise ChituError(f"{folder} holds preprocessed weights: add skip_preprocess=true")
    stored = model.adapt(open_folder(folder, config.models.load_format))
    if model.mtp:
        prefix = model.mtp.prefix
        if mtp_path := config.infer.mtp_path:
            stored = with_draft_layer(stored, open_folder(fetch_weights(mtp_path)), prefix)
        elif not any(name.startswith(prefix) for name in stored):
            raise ChituError(
                f"the checkpoint lacks its MTP layer ({prefix}*): give one in infer.mtp_path, "
                "or use infer.drafter=ngram"
            )
    checkpoint = CheckpointReader(stored, scheme, model.parameters)
    weights = resolve(model.parameters, checkpoint, precision)
    checkpoint.check_all_taken()

    found = stored.get(model.embedding.table.name) if model.embedding else None
    if found and found.dtype != precision.dtype and not precision.quant:
        action = (
            "keeping them" if precision.keep else "converting them (see keep_dtype_in_checkpoint)"
        )
        log.warning(
            f"weights are {found.dtype}, not {precision.dtype}: {action}".replace("torch.", "")
        )
    return weights
