"""Weights saved as the engine holds them: cut, derived and quantised. See docs/quantisation.md."""

import shutil
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors.torch import save_file
from torch import Tensor

from chitu.checkpoint.base import Checkpoint
from chitu.checkpoint.hf import open_safetensors
from chitu.config.layout import Layout
from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.ops.encoding import Code, Encoding
from chitu.ops.reference import PlainMatrix
from chitu.weights.loader import Weights
from chitu.weights.parameters import MatrixParameter, Parameters, VectorParameter
from chitu.weights.source import Source
from chitu.weights.tensors import Tensors, as_torch

VERSION = 1
FILE = "rank-{}.chitu"  # safetensors, under a name that no other reader takes for a checkpoint


class _SavedEncoding(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Encoding's fields, as they are on disk. A new one needs a default that old files imply."""

    code: Code
    group_size: int = 0
    scale_dtype: str = "float32"
    has_zeros: bool = False
    levels: tuple[float, ...] = ()
    scattered: tuple[int, ...] = ()
    zero: int = 0
    has_offsets: bool = False
    scale_bits: int = 8
    scale_zero: int = 0
    super_size: int = 0
    super_dtype: str = "float16"
    block_rows: int = 1

    @classmethod
    def of(cls, encoding: Encoding) -> "_SavedEncoding":
        fields = {
            name: str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
            for name, value in vars(encoding).items()
            if name != "compressed"  # the engine that loads the file decides that
        }
        return msgspec.convert(fields, cls)

    def restore(self) -> Encoding:
        fields = msgspec.structs.asdict(self)
        dtypes = {name: getattr(torch, fields[name]) for name in ("scale_dtype", "super_dtype")}
        return Encoding(**fields | dtypes)


class _Header(msgspec.Struct):
    layout: dict[str, Any]
    encodings: dict[str, _SavedEncoding]


def _layout(config: Config) -> dict[str, Any]:
    """The settings that decide what a rank holds."""
    infer = config.infer
    sharing = ("pp_layer_partition", "replicate_dense_mlp", "dp_local_head", "fuse_shared_experts")
    return {
        "dtype": config.precision,
        "keep_dtype_in_checkpoint": config.keep_dtype_in_checkpoint,
        "quant": config.quant,
        "infer.mla_absorb": infer.mla_mode,
        **{f"infer.{k}_size": getattr(infer, f"{k}_size") for k in ("tp", "pp", "dp", "ep")},
        **{f"infer.{k}": getattr(infer, k) for k in sharing if Layout.of(infer).world > 1},
    }


def save(parameters: Parameters, config: Config, path: Path) -> None:
    """The parameters were loaded into the reference ops."""
    tensors: dict[str, Tensor] = {vector.name: vector.value for vector in parameters.vectors}
    header = _Header(_layout(config), {})
    for matrix in parameters.matrices:
        assert isinstance(matrix.value, PlainMatrix)
        parts = matrix.value.parts._asdict().items()
        tensors |= {f"{matrix.name}.{name}": part for name, part in parts if part is not None}
        header.encodings[matrix.name] = _SavedEncoding.of(matrix.value.encoding)
    metadata = {"version": str(VERSION), "header": msgspec.json.encode(header).decode()}
    save_file(tensors, path, metadata)
    shutil.copymode(path.with_name("config.json"), path)  # safetensors makes it private


def open_preprocessed(
    parameters: Parameters, config: Config, checkpoint: Checkpoint, rank: int
) -> Weights:
    if not (files := checkpoint.extra_files(FILE.format("*"))):
        raise ChituError(
            f"skip_preprocess=true, but {checkpoint} has no {FILE.format(rank)}: "
            "see script/preprocess_and_save.py"
        )
    path = files[0].with_name(FILE.format(rank))
    # A node needs only its own ranks' files, and any of them tells the layout.
    known = path if path in files else files[0]
    raw, metadata = open_safetensors(known)
    tensors, header = Tensors(as_torch(raw)), _header(known, metadata)
    wanted = msgspec.json.decode(msgspec.json.encode(_layout(config)))
    if not any(".kv_a_proj_with_mqa." in name for name in header.encodings):
        header.layout.pop("infer.mla_absorb", None)  # it means nothing without latent attention
    if differing := [key for key, value in header.layout.items() if wanted.get(key) != value]:
        saved = " ".join(
            f"{key}={msgspec.json.encode(header.layout[key]).decode()}" for key in differing
        )
        raise ChituError(
            f"{checkpoint} was saved with {saved}: use that, or preprocess it again".replace(
                '"', ""
            )
        )
    if known != path:
        raise ChituError(f"{path} is missing")

    def source(matrix: MatrixParameter) -> Source:
        if not (entry := header.encodings.get(matrix.name)):
            raise ChituError(
                f"{path} lacks {matrix.name}: it is for another model, or has no MTP layer"
            )
        return Source.stored(matrix.shape, entry.restore(), tensors, f"{matrix.name}.")

    matrices = {matrix: source(matrix) for matrix in parameters.matrices}

    def vector(declared: VectorParameter) -> Tensor:
        if declared.aliases and declared.name not in tensors:
            return torch.ones(1)
        shape = declared.held(torch.empty(declared.shape)).shape
        return tensors.take(declared.name, shape).read(...).clone()

    vectors = {each: vector(each) for each in parameters.vectors}
    tensors.check_all_taken(parameters.unused)
    return Weights(vectors, matrices)


def _header(path: Path, metadata: dict[str, str]) -> _Header:
    if (version := metadata.get("version")) != str(VERSION):
        raise ChituError(f"{path} has format version {version}, and this chitu reads {VERSION}")
    try:
        return msgspec.json.decode(metadata.get("header", ""), type=_Header)
    except msgspec.DecodeError as error:
        raise ChituError(f"{path} is damaged: {error}") from None
