"""bitsandbytes' NF4: 16 levels from a table, with a scale for each block of the flat matrix."""

import json
from math import gcd

import torch
from msgspec import convert

from chitu.config.schema import Quant
from chitu.errors import ChituError
from chitu.ops.encoding import Encoded, Encoding, join_nibbles, nibble_columns, split_nibbles
from chitu.weights.formats import Fields, QuantConfig, StoredModule, require
from chitu.weights.source import Source, quantized

_STATE = "weight.quant_state.bitsandbytes__nf4"


class NF4Config(QuantConfig, frozen=True):
    title = "bitsandbytes' NF4"

    @classmethod
    def parse(cls, fields: Fields) -> QuantConfig | None:
        if fields.get("quant_method") != "bitsandbytes":
            return None
        require(fields, load_in_8bit=[False], bnb_4bit_quant_type=["nf4"])
        require(fields, bnb_4bit_quant_storage=["uint8"])
        return convert(fields, cls)

    @property
    def quant(self) -> Quant:
        return "int4"

    def matches(self, module: StoredModule) -> bool:
        return module.has(_STATE)

    def read(self, module: StoredModule) -> Source:
        """bitsandbytes flattens the matrix, so a block may run on into the next row."""
        outputs, inputs = module.outputs, module.inputs

        try:
            state = json.loads(module.take(_STATE, None, [torch.uint8]).read(...).numpy().tobytes())
            shape, block = state["shape"], int(state["blocksize"])
            nested = "nested_blocksize" in state and (
                state["nested_blocksize"],
                state["nested_offset"],
            )
        except (ValueError, KeyError, TypeError) as error:
            raise ChituError(f"{module.prefix}{_STATE} can't be read: {error!r}") from None
        if shape != [outputs, inputs]:
            raise ChituError(
                f"{module.prefix}weight has shape {shape}; config.json implies {[outputs, inputs]}"
            )
        blocks = -(-outputs * inputs // block)
        weight = module.take("weight", (-(-outputs * inputs // 2), 1), [torch.uint8])
        levels = module.take("weight.quant_map", (16,), [torch.float32]).read(...)
        absmax = module.take("weight.absmax", (blocks,), [torch.uint8 if nested else torch.float32])
        if nested:
            outer = module.take("weight.nested_absmax", (-(-blocks // nested[0]),), [torch.float32])
            outer_levels = module.take("weight.nested_quant_map", (256,), [torch.float32])
        size = gcd(block, inputs)  # a run of this many inputs never leaves its block

        def read(rows: slice, columns: range) -> Encoded:
            start, stop = rows.start * inputs, rows.stop * inputs
            pairs = weight.read(slice(start // 2, -(-stop // 2))).flatten()
            if inputs % 2:  # a byte, too, may run on
                codes = split_nibbles(pairs >> 4 | pairs << 4)[start % 2 :][: stop - start]
                codes = nibble_columns(join_nibbles(codes.view(-1, inputs)), columns)
            else:
                first, before = divmod(columns.start, 2)
                pairs = pairs.view(-1, inputs // 2)[:, first : -(-columns.stop // 2)]
                codes = nibble_columns(
                    pairs >> 4 | pairs << 4, range(before, before + len(columns))
                )
            block_of = torch.arange(start, stop, size).view(-1, inputs // size) // block
            scales = absmax.read(...)[block_of]
            if nested:
                scales = (
                    outer_levels.read(...)[scales.int()] * outer.read(...)[block_of // nested[0]]
                )
                scales += nested[1]
            return Encoded(codes, scales)

        return module.repacked(Encoding("nibble", size, levels=tuple(levels.tolist())), read)

    def imitate(self, name: str, floats: Source) -> Source:
        return quantized(floats, "int4")
