"""Block formats as encodings: their size, their values, and cuts through them."""

import pytest
import torch

from chitu.ops.encoding import Encoded, pack_bits, unpack_bits
from support.matrices import ENCODINGS, weights_in

# Bytes for 256 weights in a GGUF file.
FILE_BYTES = {
    "Q4_0": 144,
    "Q4_1": 160,
    "Q5_0": 176,
    "Q5_1": 192,
    "Q8_0": 272,
    "Q2_K": 84,
    "Q3_K": 110,
    "Q4_K": 144,
    "Q5_K": 176,
    "Q6_K": 210,
    "IQ4_NL": 144,
    "IQ4_XS": 136,
    "MXFP4": 136,
}


def test_block_formats_have_their_files_size():
    assert {name: ENCODINGS[name].size(1, 256) for name in FILE_BYTES} == FILE_BYTES
    assert ENCODINGS["NVFP4"].size(1, 4096) == 4096 // 2 + 4096 // 16 + 4


@pytest.mark.parametrize("bits", range(2, 9))
def test_bits_are_packed_from_the_lowest_up(bits):
    values = torch.randint(1 << bits, (1, 19), generator=torch.Generator().manual_seed(0))
    number = sum(value << bits * i for i, value in enumerate(values[0].tolist()))
    packed = pack_bits(values, bits)
    assert bytes(packed[0].tolist()) == number.to_bytes(-(-19 * bits // 8), "little")
    assert unpack_bits(packed, bits, 19).tolist() == values.tolist()


def test_scales_and_offsets_have_two_levels():
    inputs, groups = torch.arange(512), torch.arange(32)
    codes, scales, offsets = inputs % 4, groups % 16, groups % 7
    super_scales, super_offsets = torch.tensor([0.5, 3.0]), torch.tensor([-0.25, -2.0])
    rows = Encoded(
        pack_bits(codes[None], 2),
        pack_bits(scales[None], 4),
        offsets=pack_bits(offsets[None], 4),
        super_scales=super_scales[None].half(),
        super_offsets=super_offsets[None].half(),
    )
    expected = codes * scales[inputs // 16] * super_scales[inputs // 256]
    expected += offsets[inputs // 16] * super_offsets[inputs // 256]
    assert ENCODINGS["Q2_K"].decode(rows, 512)[0].equal(expected)


@pytest.mark.parametrize("format_", [*ENCODINGS, "int4", "scattered", torch.bfloat16])
def test_any_run_of_inputs_keeps_its_values(format_):
    torch.manual_seed(0)
    source = weights_in(format_, 3, 768)
    whole, rows = source.floats(slice(0, 3)), source.read(slice(0, 3))
    for columns in (range(768), range(256, 768), range(384, 768), range(7, 300), range(33, 35)):
        encoding, cut = source.encoding.narrow(768, columns)
        part = cut(rows._replace(codes=source.encoding.code_columns(rows.codes, columns)))
        assert _shapes(part) == _shapes(encoding.empty(3, len(columns)))
        assert encoding.decode(part, len(columns)).equal(whole[:, columns.start : columns.stop])


def _shapes(rows):
    return [None if part is None else (part.shape, part.dtype) for part in rows]
