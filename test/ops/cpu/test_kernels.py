"""Each native kernel against its reference op, on shapes that fit no vector, in every build."""

import inspect
import logging
import shutil
import time
from dataclasses import replace
from itertools import accumulate, cycle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from benchmark_kernels import Ceilings
from chitu.errors import ChituError
from chitu.ops import select
from chitu.ops.cpu.builds import choose_build, load_build, supported_builds
from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.encoding import Encoded, Encoding
from chitu.ops.reference import Ops
from chitu.ops.types import Routing
from chitu.weights.source import Source
from support.matrices import ENCODINGS, ROUTINGS, activations, packed, weights_in

REFERENCE = Ops()
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
FORMATS = [*DTYPES, "compressed", "int8", "int4", "fp8", "mxfp4", "scattered", "desc_act"]
INTEGER_FORMATS = ["int8", "int4", "mxfp4", *list(ENCODINGS)[:-3]]
ACTIVATIONS = ["silu", "gelu", "gelu_tanh"]
TIGHT = {"atol": 2e-5, "rtol": 2e-5}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, 1, 1), (2, 33, 31), (5, 17, 65), (13, 95, 127), (29, 64, 2081), (401, 47, 50)],
)
def test_linear(native, format_, activation, rows, outputs, inputs):
    """Beside a matrix of another format, which may want its inputs packed another way."""
    x, bias = activations(rows, inputs), torch.randn(outputs)
    first, second = (
        weights_in(format_, outputs, inputs),
        weights_in(torch.bfloat16, outputs, inputs),
    )

    def product(ops, coarsest):
        return ops.linear(x, [packed(ops, first, bias, coarsest), packed(ops, second)], activation)

    expected = product(REFERENCE, torch.float32)
    assert_close(product(native, torch.float32), expected, **TIGHT)
    # Unpacked weights may then be rounded by 2**-9 each, and int8 rounds the inputs by 2**-8.
    rounding = {"atol": 0.06 if format_ == "int8" else 0.02, "rtol": 0.01}
    close = TIGHT if format_ in (*DTYPES, "compressed") else rounding
    assert_close(product(native, coarsest_for(format_)), expected, **close)


@pytest.mark.parametrize("format_", ["compressed", "int8"])
@pytest.mark.parametrize(
    ("rows", "computed"),
    [
        ([], []),
        ([99], [99]),
        ([0, 1, 99], [0, 1, 99]),
        ([3, 35, 68, 69], [*range(3, 36), 68, 69]),  # a short gap is not worth leaving out
    ],
)
def test_linear_leaves_out_rows_that_are_not_wanted(native, format_, rows, computed):
    x, wanted = activations(100, 70), torch.zeros(100, dtype=torch.int32)
    matrices = [packed(native, weights_in(format_, 40, 70), coarsest=coarsest_for(format_))]
    expected = torch.zeros(100, 40)
    expected[computed], wanted[rows] = native.linear(x, matrices)[computed], 1
    assert native.linear(x, matrices, wanted=wanted).equal(expected)


@pytest.mark.parametrize("format_", ENCODINGS)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (70, 1280), (33, 301)])
def test_block_formats(native, one_thread, format_, outputs, inputs):
    source, x = weights_in(format_, outputs, inputs), activations(45, inputs)
    weights = source.floats(slice(0, outputs))
    exact, rounded = (packed(native, source, None, to) for to in (torch.float32, torch.bfloat16))
    unpacked = native.embed(torch.arange(outputs).int(), exact)
    if format_ in ("NVFP4", "uint7", "uneven"):  # 32-bit scales, or sums, may round differently
        assert_close(unpacked, weights, atol=1e-7, rtol=1e-6)
    else:
        assert unpacked.equal(weights)
    assert_close(native.linear(x, [exact]), x @ weights.T, **TIGHT)
    every = native.linear(x, [rounded])
    assert_close(every, x @ weights.T, atol=0.02, rtol=0.01)
    assert all(one_thread.linear(x[:rows], [rounded]).equal(every[:rows]) for rows in (1, 3, 17))


def coarsest_for(format_):
    return torch.int8 if format_ in ("int8", "Q4_K", "Q6_K") else torch.bfloat16


@pytest.mark.parametrize("format_", INTEGER_FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (70, 1280), (33, 301)])
def test_integer_products(native, one_thread, format_, outputs, inputs):
    """They lose only what rounding each 32 inputs to int8 does, and have the same bits always."""
    source, x = weights_in(format_, outputs, inputs), 1.1 * torch.randn(45, inputs)
    x[0], x[1] = 1, -1  # the largest sums
    chunks = torch.nn.functional.pad(x, (0, -inputs % 32)).unflatten(1, (-1, 32))
    largest = chunks.abs().amax(2, True)
    levels = (chunks * (torch.tensor(127.0) / largest)).round()
    rounded = (levels * largest / 127).flatten(1)[:, :inputs]
    matrices = [packed(native, source, coarsest=torch.int8)]
    every = native.linear(x, matrices)
    assert_close(every, rounded @ source.floats(slice(0, outputs)).T, **TIGHT)
    assert all(one_thread.linear(x[:rows], matrices).equal(every[:rows]) for rows in range(1, 20))


@pytest.mark.slow
@pytest.mark.parametrize("format_", INTEGER_FORMATS)
def test_amx_multiplies_integers_to_the_same_bits_as_vnni(amx_emulator, format_):
    amx, vnni = CpuOps("amx", [[]] * 2), CpuOps("avx512_vnni", [[]])
    for rows, outputs, inputs in [(12, 1, 1), (16, 33, 96), (45, 40, 1312)]:
        x, source = activations(rows, inputs), weights_in(format_, outputs, inputs)
        before = amx_emulator and amx_emulator.count_byte_products()
        ours, theirs = (o.linear(x, [packed(o, source, None, torch.int8)]) for o in (amx, vnni))
        assert ours.equal(theirs)
        assert not amx_emulator or amx_emulator.count_byte_products() > before


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 16, 29])
def test_amx_multiplies_bfloat16(amx_emulator, rows):
    ops, x, source = CpuOps("amx", [[]]), activations(rows, 70), weights_in(torch.bfloat16, 40, 70)
    expected = REFERENCE.linear(x, [packed(REFERENCE, source)])
    assert_close(ops.linear(x, [packed(ops, source)]), expected, **TIGHT)


@pytest.mark.slow
@pytest.mark.parametrize(("amx_seconds", "unit"), [(1, "AMX"), (4, "VNNI")])
def test_the_quicker_unit_multiplies_integers(amx_emulator, monkeypatch, caplog, amx_seconds, unit):
    ticks = accumulate(cycle([0, amx_seconds, 0, 2]))
    monkeypatch.setattr(select, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    caplog.set_level(logging.INFO)
    select.choose_integer_unit(ops := CpuOps("amx", [[]]))
    assert ops.integers_on_amx == (unit == "AMX")
    assert f"use {unit}, as AMX runs at {2 / amx_seconds:.2f} times" in caplog.text


@pytest.mark.parametrize("format_", INTEGER_FORMATS)
@pytest.mark.parametrize("code", [0, 255])
def test_the_largest_integer_products_do_not_overflow(native, format_, code):
    source, x = weights_in(format_, 32, 256), torch.tensor([[1.0], [-1.0]]).repeat(10, 256)
    rows = source.read(slice(0, 32))
    source = replace(source, read=rows._replace(codes=torch.full_like(rows.codes, code)).select)
    got = native.linear(x, [packed(native, source, coarsest=torch.int8)])
    assert_close(got.double(), x.double() @ source.floats(slice(0, 32)).double().T, **TIGHT)


@pytest.mark.parametrize("format_", ["fp8", "table", "scattered", "uint7", "uneven"])
def test_formats_without_an_integer_tile_use_floats(native, format_):
    source, x = weights_in(format_, 40, 301), torch.randn(3, 301)
    allowed, floats = (packed(native, source, None, to) for to in (torch.int8, torch.bfloat16))
    assert native.linear(x, [allowed]).equal(native.linear(x, [floats]))


@pytest.mark.parametrize("format_", ENCODINGS)
def test_blocks_are_repacked_to_what_their_split_gives(native, format_):
    """The file has each row's parts end to end, with the bytes shuffled and some bits flipped."""
    source = weights_in(format_, 70, 301)
    rows = source.read(slice(0, 70))
    parts = {name: part for name, part in rows._asdict().items() if part is not None}
    plain = torch.cat([part.view(torch.uint8) for part in parts.values()], 1)
    order = torch.randperm(plain.shape[1])
    flips = torch.randint(256, order.shape, dtype=torch.uint8)

    def split(blocks):
        widths = [part[0].nbytes for part in parts.values()]
        pieces = (blocks ^ flips)[:, order.argsort()].split(widths, 1)
        typed = zip(parts.items(), pieces, strict=True)
        return Encoded(**{n: x.flatten().view(p.dtype).view(len(x), -1) for (n, p), x in typed})

    blocks = torch.nn.functional.pad(plain[:, order] ^ flips, (3, 4))[:, 3:-4]
    matrix = native.matrix(source.shape, source.encoding, torch.float32, None)
    matrix.write_blocks(32, blocks[32:], split)
    matrix.write_blocks(0, blocks[:32], split)
    tokens = torch.arange(70).int()
    assert native.embed(tokens, matrix).equal(native.embed(tokens, packed(native, source)))


def test_every_float8_code(native):
    codes = torch.tensor([[code for code in range(256) if code % 128 != 127]], dtype=torch.uint8)
    source = Source(
        (1, 254), Encoding("float8_e4m3fn", 254), lambda _: Encoded(codes, torch.ones(1, 1))
    )
    row = native.embed(torch.zeros(1, dtype=torch.int32), packed(native, source))
    assert row.equal(codes.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("format_", FORMATS)
def test_a_row_has_the_same_bits_among_any_rows_on_any_threads(native, one_thread, format_):
    both = [
        packed(native, weights_in(format_, 37, 1111), None, coarsest_for(format_)) for _ in "gu"
    ]
    x = torch.randn(400, 1111)
    alone = torch.cat([one_thread.linear(row[None], both, "silu") for row in x])
    for rows in [*range(1, 42), 113, 400]:
        assert native.linear(x[:rows], both, "silu").equal(alone[:rows])


@pytest.mark.parametrize("format_", [*DTYPES, "compressed", "int8", "Q4_K", "Q6_K"])
@pytest.mark.parametrize("outputs", [400, 960, 1000, 1175])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_few_rows_of_a_wide_matrix_have_the_same_bits_too(native, format_, outputs, activation):
    """These may read several panels at once."""
    x, bias, coarsest = torch.randn(20, 77), torch.randn(outputs), coarsest_for(format_)
    both = [packed(native, weights_in(format_, outputs, 77), b, coarsest) for b in (bias, None)]
    among_many = native.linear(x, both, activation)
    for rows in range(1, 5):
        assert native.linear(x[:rows], both, activation).equal(among_many[:rows])


def test_a_product_after_one_of_torch(native):
    """torch may use AMX too, and leave its registers in other shapes."""
    x, matrices = torch.randn(20, 70), [packed(native, weights_in(torch.bfloat16, 40, 70))]
    before = native.linear(x, matrices)
    torch.randn(70, 90).bfloat16() @ torch.randn(90, 50).bfloat16()
    assert native.linear(x, matrices).equal(before)


def test_linear_by_head(native):
    x, sources = (
        activations(19, 5 * 21).unflatten(1, (5, 21)),
        [torch.randn(35, 21) for _ in range(5)],
    )
    ours, theirs = (
        ops.linear_by_head(x, [packed(ops, s) for s in sources]) for ops in (native, REFERENCE)
    )
    assert_close(ours, theirs, **TIGHT)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("rows", [1, 150])
def test_routing_and_experts(native, routing, rows):
    x, logits, bias = activations(rows, 45), torch.randn(rows, 21), torch.randn(21) / 5
    wanted = (torch.arange(rows) % 4 != 3).int()
    ids, weights = native.route(logits, bias, routing, wanted)
    expected_ids, expected_weights = REFERENCE.route(logits, bias, routing, wanted)
    assert ids.equal(expected_ids)
    assert_close(weights[ids >= 0], expected_weights[ids >= 0], **TIGHT)
    sources = [
        weights_in(FORMATS[(expert + i) % len(FORMATS)], *shape)
        for expert, width in enumerate([37] * 21 + [70])
        for i, shape in enumerate([(width, 45), (width, 45), (45, width)])
    ]
    for held in (range(21), range(7, 14)):
        here = sources[3 * held.start : 3 * held.stop] + sources[-3:] * routing.shared
        ours, theirs = (
            ops.experts(x, ids, weights, [packed(ops, s, None, torch.float32) for s in here], held)
            for ops in (native, REFERENCE)
        )
        assert_close(ours, theirs, **TIGHT)


def test_a_row_s_experts_add_up_alike_in_any_number_of_rounds(native, one_thread):
    x, logits = activations(700, 45), torch.randn(700, 9) + torch.linspace(-2, 2, 9)
    ids, weights = native.route(logits, None, Routing(chosen=4), None)
    sources = [weights_in("compressed", *shape) for shape in 9 * [(37, 45), (37, 45), (45, 37)]]

    def run(ops, rows):
        matrices = [packed(ops, source, None, torch.float32) for source in sources]
        return ops.experts(x[:rows], ids[:rows], weights[:rows], matrices, range(9))

    every = run(native, 700)
    assert_close(every, run(REFERENCE, 700), **TIGHT)
    assert run(one_thread, 700).equal(every) and run(native, 3).equal(every[:3])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("limit", [torch.inf, 1.5])
def test_activations(native, one_thread, activation, count, limit):
    x, bias = 4 * activations(30, 50), torch.randn(70)
    sources = [weights_in(torch.float32, 70, 50) for _ in range(count)]

    def run(ops, rows, bias):
        return ops.linear(x[:rows], [packed(ops, s, bias) for s in sources], activation, limit)

    for each in (bias, None):
        ours = run(native, 30, each)
        assert_close(ours, run(REFERENCE, 30, each), **TIGHT)
        assert all(run(one_thread, rows, each).equal(ours[:rows]) for rows in (1, 3, 17))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_experts_take_an_activation(native, activation):
    x = activations(9, 45)
    ids, weights = native.route(torch.randn(9, 3), None, Routing(chosen=2), None)
    sources = [weights_in(torch.float32, *shape) for shape in 3 * [(37, 45), (37, 45), (45, 37)]]
    ours, theirs = (
        ops.experts(x, ids, weights, [packed(ops, s) for s in sources], range(3), 2.0, activation)
        for ops in (native, REFERENCE)
    )
    assert_close(ours, theirs, **TIGHT)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_gate_saturates(native, activation):
    gates = torch.tensor([[-1e4], [-90.0], [0.0], [90.0], [1e4]])
    both = [packed(native, gates), packed(native, torch.ones(5, 1))]
    y = native.linear(torch.ones(1, 1), both, activation)
    assert_close(y, torch.tensor([[0.0, 0.0, 0.0, 90.0, 1e4]]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed(native, dtype):
    table = (torch.randn(77, 43) * torch.logspace(-7, 3, 43)).to(dtype)  # subnormal halves too
    tokens = torch.randint(77, (300,), dtype=torch.int32)
    assert native.embed(tokens, packed(native, table), 2.0).equal(2 * table[tokens].float())
    for ops in (native, REFERENCE):
        part = ops.embed(tokens, packed(ops, table[20:57]), first=20)
        assert part.equal(table[tokens].float() * ((tokens >= 20) & (tokens < 57))[:, None])


@pytest.mark.parametrize(("rows", "heads", "width"), [(1, 1, 1), (3, 5, 19), (70, 1, 333)])
def test_norms(native, rows, heads, width):
    x, weight = activations(rows, heads * width), torch.randn(width)
    cut = x.unflatten(1, (heads, width))
    assert_close(native.norm(cut, weight, 1e-2), REFERENCE.norm(cut, weight, 1e-2), **TIGHT)
    assert native.concat(cut, cut[..., :1]).equal(torch.cat([cut, cut[..., :1]], 2))

    weight, residual = torch.randn(heads * width), activations(rows, heads * width)
    summed = residual.clone()
    expected = REFERENCE.add_norm(x, 0.5, summed, weight, 1e-2)
    assert_close(native.add_norm(x, 0.5, residual, weight, 1e-2), expected, **TIGHT)
    native.add(x, into=residual)
    assert residual.equal(summed + x)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "heads", "width"), [(1, 1, 2), (3, 5, 22), (99, 3, 70)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(native, dtype, interleaved, rows, heads, width):
    table = torch.randn(50, width).to(dtype)
    positions = torch.randint(50, (rows,), dtype=torch.int32)
    x = activations(rows, heads * (width + 1)).unflatten(1, (heads, -1))[..., 1:]
    expected = x.clone()
    REFERENCE.rope(expected, positions, table, interleaved)
    native.rope(x, positions, table, interleaved)
    assert_close(x, expected, **TIGHT)


def test_a_replay_computes_on_the_rows_and_values_of_the_moment(native):
    x, weight = torch.zeros(40, 33), torch.randn(33)
    matrix = packed(native, torch.randn(66, 33))

    def forward(x):
        for _ in range(5):
            kept = native.linear(x, [matrix])[:, 33:]  # only a view keeps this buffer in use
            x = native.add_norm(kept, 1, native.linear(x, [matrix])[:, :33], weight, 1e-5)
            native.on_host(torch.Tensor.sin_, x[:, 2:9])
        return x

    replay = native.record(lambda: forward(x))
    for rows in (40, 1, 0, 17):
        x.normal_()
        assert replay(rows).equal(forward(x[:rows]))


def test_kernels_are_timed_only_once_they_are_watched(build):
    ops, x, weight = CpuOps(build, [[]]), torch.ones(3, 4), torch.ones(4)
    replay = ops.record(lambda: ops.norm(x, weight, 0.0))
    replay(3)
    ops.watch_kernels()
    before = time.monotonic_ns()
    replay(2), ops.add(x, x)
    (*first, a, b), (*second, c, d) = ops.kernel_times()
    assert (first, second) == (["norm", 2], ["add", 3])
    assert before <= a <= b <= c <= d <= time.monotonic_ns() and not ops.kernel_times()


def test_a_recording_rejects_a_torch_op(native):
    x, weight = torch.ones(2, 4), torch.ones(4)
    with pytest.raises(RuntimeError, match=r"aten\.mul.* can't be replayed"):
        native.record(lambda: native.norm(x, weight, 0.0) * 2)
    assert native.norm(x, weight, 0.0).equal(x)


def test_choosing_a_build():
    assert choose_build(None) == supported_builds()[0]
    assert choose_build("generic") == "generic"
    with pytest.raises(ChituError, match=r"CHITU_CPU_ISA=mmx: .* generic"):
        choose_build("mmx")


def test_a_folder_of_other_kernels_must_have_them(monkeypatch, tmp_path):
    monkeypatch.setenv("CHITU_CPU_KERNELS", str(tmp_path))
    with pytest.raises(ChituError, match="has no module _native_generic"):
        load_build.__wrapped__("generic")


def test_a_clone_takes_the_kernels_that_were_installed_from_it(monkeypatch, tmp_path):
    installed = tmp_path / "chitu/ops/cpu"
    shutil.copytree(Path(inspect.getfile(CpuOps)).parent, installed)
    (installed / "_native_installed.py").write_text("found = True")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_build.__wrapped__("installed").found
    (installed / "kernels.py").write_text("# of another version")
    with pytest.raises(ImportError):
        load_build.__wrapped__("installed")


@pytest.mark.parametrize("operand", [torch.float32, torch.bfloat16, torch.int8])
def test_ceilings_are_rates(native, operand):
    ceilings = Ceilings(native, 100_001)
    assert 0 < ceilings.read_rate() < 1e13 and 0 < ceilings.arithmetic_rate(operand) < 1e14
