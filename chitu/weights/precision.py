"""Decides the format in which each matrix is held."""

from dataclasses import dataclass, replace

import torch

from chitu.config.schema import Config, Quant
from chitu.errors import ChituError
from chitu.ops.cpu.matrix import has_integer_tile
from chitu.ops.encoding import COMPRESSED, FLOATS, Encoding
from chitu.ops.select import can_compress
from chitu.weights.formats import QuantConfig
from chitu.weights.parameters import MatrixParameter
from chitu.weights.source import Source, quantized


@dataclass(frozen=True)
class Precision:
    """Decides each matrix's format in memory, and how far its inputs may be rounded."""

    dtype: torch.dtype
    keep: bool = False  # a float matrix stays as the checkpoint has it
    quant: Quant | None = None
    widen_to: str = "float8_e4m3fn"  # infer.raise_lower_bit_float_to
    compress: bool = False  # what the CPU kernels hold
    on_gpu: bool = False

    @classmethod
    def of(cls, config: Config, quant_config: QuantConfig) -> "Precision":
        if config.quant and quant_config.quant not in (None, config.quant):
            raise ChituError(
                f"quant={config.quant} needs float weights, and this checkpoint is already "
                f"quantised ({quant_config.quant_method}); leave quant unset"
            )
        infer = config.infer
        host_kernels = infer.attn_type if infer.device == "cpu" else None
        host_kernels = "auto" if infer.has_gpu_ops and infer.cpu_experts else host_kernels
        return cls(
            getattr(torch, config.precision),
            config.keep_dtype_in_checkpoint,
            None if quant_config.quant else config.quant,
            infer.raise_lower_bit_float_to,
            infer.compress_weights and host_kernels is not None and can_compress(host_kernels),
            infer.has_gpu_ops,
        )

    def apply(self, parameter: MatrixParameter, source: Source) -> Source:
        if source.encoding.low_bit:
            return source
        if parameter.role == "float32":
            # Products of two bfloat16s are exact, and a GPU sums them in float32.
            exact = source.encoding == FLOATS[self.dtype] == FLOATS[torch.bfloat16]
            return source if exact else source.converted(torch.float32)
        if self.quant and parameter.role != "plain":
            # Every token passes a table's errors straight on, so it keeps 8 bits. So do derived
            # matrices, which are all that an Int4Reader leaves in floats.
            wide = parameter.role == "table" or self.quant == "int4"
            return quantized(source, "int8" if wide else self.quant)
        return source if self.keep and not parameter.derive else source.converted(self.dtype)

    def held(self, parameter: MatrixParameter, source: Source) -> Source:
        """The same weights, in the encoding that says how their device holds them."""
        if self.on_gpu and not parameter.on_host:
            return source
        if parameter.role == "float32" and source.encoding == FLOATS[torch.bfloat16]:
            return source.converted(torch.float32)
        if self.compress and source.encoding == FLOATS[torch.bfloat16]:
            return replace(source, encoding=COMPRESSED)
        if source.encoding.block_rows > 1:
            return replace(source, encoding=replace(source.encoding, block_rows=1))
        return source

    def is_ragged(self, parameter: MatrixParameter, encoding: Encoding) -> bool:
        """Whether it is so as its device holds it: only a CPU sorts the inputs by group."""
        if parameter.on_host or not self.on_gpu:
            encoding = encoding.sorted_by_group()
        return encoding.is_ragged(parameter.shape[1])

    def coarsest(self, parameter: MatrixParameter, encoding: Encoding) -> torch.dtype:
        """What a product may round to. A back end with no integer product for it uses floats."""
        if parameter.role == "float32":
            return torch.float32
        if self.dtype == torch.float32 or not encoding.low_bit:
            return self.dtype
        if self.widen_to != "float8_e4m3fn":
            widened: torch.dtype = getattr(torch, self.widen_to)
            return widened
        return torch.int8 if has_integer_tile(encoding, parameter.shape[1]) else self.dtype
