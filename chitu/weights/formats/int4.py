"""4-bit integers with a scale and a zero for each group, as GPTQ and AWQ pack them in int32."""

from collections.abc import Callable

import torch
from msgspec import convert
from torch import Tensor

from chitu.config.schema import Quant
from chitu.ops.encoding import (
    INTEGERS,
    Encoded,
    Encoding,
    join_nibbles,
    nibble_columns,
    split_nibbles,
)
from chitu.weights.formats import Fields, QuantConfig, StoredModule, require
from chitu.weights.source import Source, quantized
from chitu.weights.tensors import StoredTensor

_ALL = slice(None)


class _GroupedInt4(QuantConfig, frozen=True):
    """What both share: scales and packed zeros, by group and then by output."""

    group_size: int = 128  # -1 is a whole row

    @property
    def quant(self) -> Quant:
        return "int4"

    def imitate(self, name: str, floats: Source) -> Source:
        return quantized(floats, "int4", self._group_size(floats.shape[1]))

    def _group_size(self, inputs: int) -> int:
        return self.group_size if self.group_size > 0 else inputs

    def _source(
        self,
        module: StoredModule,
        codes: Callable[[slice, range], Tensor],
        zeros: Callable[[StoredTensor, slice], Tensor],
    ) -> Source:
        size = self._group_size(module.inputs)
        groups = -(-module.inputs // size)
        scales = module.take("scales", (groups, module.outputs))
        words = module.take("qzeros", (groups, module.outputs // 8), [torch.int32])
        assert isinstance(scales.dtype, torch.dtype)
        return module.repacked(
            Encoding("nibble", size, scales.dtype, has_zeros=True, levels=INTEGERS),
            lambda rows, columns: Encoded(
                codes(rows, columns), scales.read((_ALL, rows)).T, zeros(words, rows)
            ),
        )


class GPTQConfig(_GroupedInt4, frozen=True):
    """`qweight` is [inputs / 8, outputs]."""

    title = "4-bit GPTQ"

    checkpoint_format: str = "gptq"

    @classmethod
    def parse(cls, fields: Fields) -> QuantConfig | None:
        if fields.get("quant_method") != "gptq":
            return None
        fields = {"checkpoint_format": fields.get("format", "gptq")} | fields  # `format` is newer
        require(fields, bits=[4], checkpoint_format=["gptq", "gptq_v2"], is_marlin_format=[False])
        require(fields, pack_dtype=["int32"])
        for pattern, own in convert(fields.get("dynamic", {}), dict[str, Fields | None]).items():
            if own and not pattern.startswith("-:"):  # those are left unquantised
                method = {"quant_method": f"gptq, dynamic settings for {pattern}"}
                require(own | method, bits=[4], group_size=[fields.get("group_size", 128)])
        return convert(fields, cls)

    @classmethod
    def is_implied(cls, fields: Fields) -> bool:
        """With no config, packed integers are read as GPTQ with its default settings."""
        is_gptq = fields["quant_method"] == "gptq"
        return is_gptq and cls.of({"quantization_config": fields}) == cls("gptq")

    def matches(self, module: StoredModule) -> bool:
        return module.has("qweight")

    def read(self, module: StoredModule) -> Source:
        weight = module.take("qweight", (module.inputs // 8, module.outputs), [torch.int32])
        offset = self.checkpoint_format != "gptq_v2"  # the first format stores zero - 1

        def codes(rows: slice, columns: range) -> Tensor:
            first, before = divmod(columns.start, 8)
            words = weight.read((slice(first, -(-columns.stop // 8)), rows)).T
            packed = (
                words.clone(memory_format=torch.contiguous_format)
                .flatten()
                .view(torch.uint8)
                .view(len(words), -1)
            )
            return nibble_columns(packed, range(before, before + len(columns)))

        source = self._source(
            module,
            codes,
            lambda words, rows: _output_nibbles(words, rows, order=list(range(8))) + offset,
        )
        return module.scattered(source, "g_idx", "scales")


class AWQConfig(_GroupedInt4, frozen=True):
    """`qweight` is [inputs, outputs / 8], with each word's outputs interleaved."""

    title = "4-bit AWQ"

    @classmethod
    def parse(cls, fields: Fields) -> QuantConfig | None:
        if fields.get("quant_method") != "awq":
            return None
        gemm = ["gemm", "GEMM"]
        require(fields, bits=[4], version=gemm, format=gemm, checkpoint_format=gemm)
        return convert(fields, cls)

    def matches(self, module: StoredModule) -> bool:
        return self.quant_method == "awq" and module.has("qweight")

    def read(self, module: StoredModule) -> Source:
        weight = module.take("qweight", (module.inputs, module.outputs // 8), [torch.int32])

        order = [0, 4, 1, 5, 2, 6, 3, 7]

        def codes(rows: slice, columns: range) -> Tensor:
            return join_nibbles(
                _output_nibbles(weight, rows, order, slice(columns.start, columns.stop))
            )

        return self._source(module, codes, lambda words, rows: _output_nibbles(words, rows, order))


def _output_nibbles(words: StoredTensor, rows: slice, order: list[int], n: slice = _ALL) -> Tensor:
    """[rows, n] from [n, outputs / 8] words, whose nibble order[i] is that of output i."""
    first = rows.start // 8
    stored = words.read((n, slice(first, -(-rows.stop // 8)))).contiguous()
    nibbles: Tensor = (
        split_nibbles(stored.view(torch.uint8)).unflatten(1, (-1, 8))[..., order].flatten(1)
    )
    return nibbles[:, rows.start - 8 * first : rows.stop - 8 * first].T
