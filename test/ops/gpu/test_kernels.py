"""Each GPU op against its reference, on shapes that fit no tile."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from chitu.ops.encoding import Encoded, Encoding
from chitu.ops.gpu.device import Gpu
from chitu.ops.gpu.kernels import CompiledOps
from chitu.ops.reference import ACTIVATIONS, Ops
from chitu.ops.types import Batch, PagedCache, Routing
from chitu.weights.formats.fp8 import FP8Config
from chitu.weights.source import Source
from support.draws import FILTERS, draws
from support.matrices import ENCODINGS, ROUTINGS, activations, as_source, packed, weights_in
from support.tools import EVERYTHING

REFERENCE = Ops()
F32, F16, BF16, FP8 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn
FORMATS = [BF16, "int8", "int4", "fp8", "mxfp4", "table", "scattered"]
# A result, and on the way to it each weight, is rounded to the dtype. Results are a few units.
CLOSE = {F32: 2e-5, F16: 4 * 2**-10, BF16: 4 * 2**-7}


def on(ops, x):
    """Activations move with their strides, so that a view stays one."""
    dtype = ops.dtype if x.is_floating_point() else x.dtype
    return torch.empty_strided(
        x.shape, x.stride(), dtype=dtype, device=ops.device.torch_device
    ).copy_(x)


def check(ops, got, expected):
    assert got.dtype == ops.dtype
    assert_close(got.float().cpu(), expected, atol=CLOSE[ops.dtype], rtol=CLOSE[ops.dtype])


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize(
    ("dtype", "rows", "outputs", "inputs"),
    [(F32, 19, 17, 65), (BF16, 3, 33, 301), (F16, 70, 47, 129), (BF16, 131, 70, 160)],
)
def test_linear(gpu_ops, format_, dtype, rows, outputs, inputs):
    ops, x, bias = gpu_ops(dtype), activations(rows, inputs), torch.randn(outputs)
    sources = [weights_in(format_, outputs, inputs), weights_in(format_, outputs + 5, inputs)]
    ours, theirs = (
        [packed(each, source, b, dtype) for source, b in zip(sources, (bias, None), strict=True)]
        for each in (ops, REFERENCE)
    )
    check(ops, ops.linear(on(ops, x), ours), REFERENCE.linear(x, theirs))
    assert ops.linear(on(ops, x[:0]), ours).shape == (0, 2 * outputs + 5)


@pytest.mark.parametrize("format_", ENCODINGS)
@pytest.mark.parametrize(("dtype", "inputs"), [(F32, 77), (BF16, 600)])
def test_block_formats_are_multiplied_packed(gpu_ops, format_, dtype, inputs):
    ops, x = gpu_ops(dtype), activations(3, inputs)
    sources = [weights_in(format_, outputs, inputs) for outputs in (9, 5)]
    ours, theirs = ([packed(each, s, None, dtype) for s in sources] for each in (ops, REFERENCE))
    check(ops, ops.linear(on(ops, x), ours), REFERENCE.linear(x, theirs))
    held = sum(part.nbytes for part in ours[0].parts if part is not None)
    assert held == ENCODINGS[format_].size(9, inputs)


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("formats", [(F16, F16), (F16, "int8"), (F16,)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("limit", [torch.inf, 0.5])
def test_activations(gpu_ops, dtype, formats, activation, limit):
    ops, x = gpu_ops(dtype), activations(9, 50)
    sources = [weights_in(format_, 37, 50) for format_ in formats]
    ours, theirs = ([packed(each, s, None, dtype) for s in sources] for each in (ops, REFERENCE))
    expected = REFERENCE.linear(x, theirs, activation, limit)
    check(ops, ops.linear(on(ops, x), ours, activation, limit), expected)


@pytest.mark.parametrize("stored", [F32, BF16])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_router_stays_in_float32(gpu_ops, dtype, stored):
    ops, x, router = gpu_ops(dtype), activations(5, 50).to(dtype), torch.randn(7, 50).to(stored)
    got = ops.linear(on(ops, x), [packed(ops, router, None, F32)])
    assert_close(got.cpu(), x.float() @ router.float().T)


@pytest.mark.parametrize("format_", ["Q4_0", "MXFP4", "int4"])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_four_bit_weights_are_rounded_only_once(gpu_ops, dtype, format_):
    ops, source = gpu_ops(dtype), weights_in(format_, 40, 64)
    got = ops.linear(on(ops, torch.eye(64)), [packed(ops, source, None, dtype)])
    assert got.cpu().T.equal(source.floats(slice(0, 40)).to(dtype))


def test_a_deep_product_is_split_unless_sums_must_keep_their_order(gpu, gpu_ops, monkeypatch):
    def noting(self, kernel, grid, *arguments, **constants):
        splits.append(grid[2])
        launch(self, kernel, grid, *arguments, **constants)

    ops, x, splits, launch = gpu_ops(F16), activations(3, 4099), [], Gpu.launch
    sources = [weights_in("int8", 20, 4099) for _ in range(2)]
    ours, theirs = ([packed(each, s, None, F16) for s in sources] for each in (ops, REFERENCE))
    monkeypatch.setattr(Gpu, "launch", noting)
    for invariant in (False, False, True):  # the second finds the counters as the first left them
        monkeypatch.setattr(gpu, "batch_invariant", invariant)
        check(ops, ops.linear(on(ops, x), ours, "silu"), REFERENCE.linear(x, theirs, "silu"))
    assert splits[0] == splits[1] > splits[2] == 1 or not gpu.capability


@pytest.mark.parametrize("fp8_products", [False, True])
@pytest.mark.parametrize(
    "rows", [[(0, 256), (0, 70)], [(0, 70), (0, 256)], [(32, 300), (128, 300)]]
)
def test_fp8_blocks_hold_one_scale_each(gpu, gpu_ops, rows, fp8_products):
    """Stacked, even where a matrix starts or ends within a block."""
    ops, x = gpu_ops(F16, fp8_products=fp8_products and gpu.has_fp8), activations(5, 200)
    weights = torch.randn(300, 200) * torch.logspace(-2, -1, 300)[:, None]
    whole = FP8Config(weight_block_size=(128, 128)).imitate("", as_source(weights))
    sources = [whole.part(range(*own), range(200)) for own in rows]
    ours, theirs = ([packed(each, s, None, F16) for s in sources] for each in (ops, REFERENCE))
    held = [sum(part.nbytes for part in matrix.parts[:2]) for matrix in ours]
    assert held == [source.size for source in sources] and whole.size == 300 * 200 + 3 * 2 * 4
    rounded = rounded_to_fp8(x, 128) if ours[0].operand == FP8 else x
    check(ops, ops.linear(on(ops, x), ours), REFERENCE.linear(rounded, theirs))


def rounded_to_fp8(x, run):
    runs = torch.nn.functional.pad(x, (0, -x.shape[-1] % run)).unflatten(-1, (-1, run))
    scales = runs.abs().amax(-1, keepdim=True) / 448
    return ((runs / scales).to(FP8).float() * scales).flatten(-2)[..., : x.shape[-1]]


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 5, 7), (67, 70, 300), (130, 131, 256)])
def test_fp8_products_round_the_inputs_in_runs(gpu, gpu_ops, rows, outputs, inputs):
    if not gpu.has_fp8:
        pytest.skip(f"{gpu.arch} has no FP8 products")
    ops, x = gpu_ops(F16, fp8_products=True), torch.randn(rows, 2, inputs).half().float()
    sources = [weights_in("fp8", outputs, inputs) for _ in range(2)]
    ours, theirs = ([packed(each, s) for s in sources] for each in (ops, REFERENCE))
    expected = REFERENCE.linear_by_head(rounded_to_fp8(x, 128), theirs)
    check(ops, ops.linear(on(ops, x[:, 0]), ours[:1]), expected[:, 0])
    check(ops, ops.linear_by_head(on(ops, x), ours), expected)


@pytest.mark.parametrize("format_", [F16, "int4"])
def test_linear_by_head(gpu_ops, format_):
    ops, x = gpu_ops(F16), activations(19, 5 * 21).unflatten(1, (5, 21))
    sources = [weights_in(format_, 35, 21) for _ in range(5)]
    ours, theirs = ([packed(each, s, None, F16) for s in sources] for each in (ops, REFERENCE))
    check(ops, ops.linear_by_head(on(ops, x), ours), REFERENCE.linear_by_head(x, theirs))


@pytest.mark.parametrize("format_", [*FORMATS, *ENCODINGS])
def test_embed(gpu_ops, format_):
    ops, source = gpu_ops(F32), weights_in(format_, 37, 301)
    tokens = torch.randint(70, (21,), dtype=torch.int32)
    ours, theirs = (packed(each, source, None, F32) for each in (ops, REFERENCE))
    check(ops, ops.embed(on(ops, tokens), ours, 2, 20), REFERENCE.embed(tokens, theirs, 2, 20))


def test_every_float8_code(gpu_ops):
    codes = torch.tensor([[code for code in range(256) if code % 128 != 127]], dtype=torch.uint8)
    encoding, ops = Encoding("float8_e4m3fn", 254), gpu_ops(F32)
    table = packed(ops, Source((1, 254), encoding, lambda _: Encoded(codes, torch.ones(1, 1))))
    row = ops.embed(on(ops, torch.zeros(1, dtype=torch.int32)), table)
    assert row.cpu().equal(codes.view(FP8).float())


@pytest.mark.parametrize("dtype", [BF16, F16, FP8])
def test_the_cache_rounds_as_torch_does(gpu_ops, dtype):
    levels = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = torch.cat([(levels[1:] + levels[:-1]) / 2, torch.tensor([0, 1 + 2**-8, torch.inf])])
    values = torch.cat([torch.randn(999) * torch.logspace(-4, 4, 999), ties, -ties])[None]
    ops = gpu_ops(F32)
    zero = on(ops, torch.zeros(1, dtype=torch.int32))
    cache = PagedCache(ops.device.zeros((1, 1, 1, values.shape[1]), dtype), zero[None], None)
    ops.write_kv(on(ops, values[None]), Batch(zero, zero, zero, {}), cache, channel=0)
    expected = values.clamp(-448, 448) if dtype == FP8 else values
    assert cache.data[0, 0].float().cpu().equal(expected.to(dtype).float())


def routed(ops, logits, bias, routing, wanted):
    moved = [None if x is None else x.to(ops.device.torch_device) for x in (logits, bias, wanted)]
    return ops.route(*moved[:2], routing, moved[2])


@pytest.mark.parametrize("routing", ROUTINGS)
def test_route(gpu_ops, routing):
    logits, bias, wanted = torch.randn(37, 21), torch.randn(21) / 5, (torch.arange(37) % 4).int()
    ids, weights = (x.cpu() for x in routed(gpu_ops(F16), logits, bias, routing, wanted))
    expected_ids, expected_weights = REFERENCE.route(logits, bias, routing, wanted)
    assert ids.equal(expected_ids)
    assert_close(weights[ids >= 0], expected_weights[ids >= 0])


@pytest.mark.parametrize("routing", ROUTINGS[1:3])
def test_a_row_of_nan_gets_experts_that_exist(gpu_ops, routing):
    ids, _ = routed(gpu_ops(F16), torch.full((1, 21), torch.nan), None, routing, None)
    chosen = set(ids[0, : routing.chosen].tolist())
    assert len(chosen) == routing.chosen and chosen <= set(range(21))


@pytest.mark.parametrize(
    ("dtype", "formats", "rows", "held"),
    [
        (F32, [F32], 1, range(7)),  # fewer slots than experts
        (F16, [F16], 11, range(7)),  # masked
        (F16, [F16], 400, range(2, 5)),  # contiguous, and more slots than one pass takes
        (F32, ["int4", "scattered", BF16], 23, range(7)),  # several kinds, and mixed within one
        (BF16, ["mxfp4"], 23, range(3, 7)),
        (F32, ["Q4_K", "Q6_K"], 5, range(3, 7)),
    ],
)
@pytest.mark.parametrize("shared", [False, True])
def test_experts(gpu_ops, dtype, formats, rows, held, shared):
    ops, x = gpu_ops(dtype), activations(rows, 45)
    logits = torch.randn(rows, 7) + torch.tensor([0, -9, 0, 2, 0, 0, 0])  # one idle, and one busy
    wanted = (torch.arange(rows) % 4 != 3).int()
    ids, weights = REFERENCE.route(logits, None, Routing(chosen=3, shared=shared), wanted)
    sources = [
        weights_in(formats[(expert % 2 + i) % len(formats)], *shape)
        for expert, width in enumerate([37] * len(held) + [70] * shared)
        for i, shape in enumerate([(width, 45), (width, 45), (45, width)])
    ]
    ours, theirs = ([packed(each, s, None, dtype) for s in sources] for each in (ops, REFERENCE))
    got = ops.experts(on(ops, x), on(ops, ids), weights.to(ops.device.torch_device), ours, held)
    check(ops, got, REFERENCE.experts(x, ids, weights, theirs, held))


@pytest.mark.parametrize(("activation", "gated"), [("gelu", True), ("relu2", False)])
def test_experts_take_an_activation(gpu_ops, activation, gated):
    ops, x, how = gpu_ops(F32), activations(3, 20), (range(2), torch.inf, activation, gated)
    ids, weights = REFERENCE.route(torch.randn(3, 2), None, Routing(chosen=1), None)
    sources = [weights_in(F32, 20, 20) for _ in range(2 * (2 + gated))]
    ours, theirs = ([packed(each, s, None, F32) for s in sources] for each in (ops, REFERENCE))
    got = ops.experts(on(ops, x), on(ops, ids), on(ops, weights), ours, *how)
    check(ops, got, REFERENCE.experts(x, ids, weights, theirs, *how))


def test_experts_with_fp8_products(gpu, gpu_ops):
    if not gpu.has_fp8:
        pytest.skip(f"{gpu.arch} has no FP8 products")
    ops, x = gpu_ops(F16, fp8_products=True), activations(9, 200)
    ids, weights = REFERENCE.route(torch.randn(9, 4), None, Routing(chosen=2), None)
    sources = [weights_in("fp8", *s) for _ in range(4) for s in [(150, 200)] * 2 + [(200, 150)]]
    ours, theirs = ([packed(each, s) for s in sources] for each in (ops, REFERENCE))
    got = ops.experts(on(ops, x), on(ops, ids), weights.to(ops.device.torch_device), ours, range(4))
    expected = REFERENCE.experts(x, ids, weights, theirs, range(4))
    # Rounding to three bits errs by 2.7% of a value on average, and three roundings reach y.
    assert 0.01 < (got.cpu() - expected).norm() / expected.norm() < 0.06


def check_pointwise(ops, rows, heads, width):
    x, weight, place = activations(rows, heads * width), torch.randn(width), ops.device.torch_device
    cut = x.unflatten(1, (heads, width))
    check(ops, ops.norm(on(ops, cut), weight.to(place), 1e-2), REFERENCE.norm(cut, weight, 1e-2))

    weight, summed = torch.randn(heads * width), activations(rows, heads * width)
    residual = on(ops, summed)
    got = ops.add_norm(on(ops, x), 0.5, residual, weight.to(place), 1e-2)
    check(ops, got, REFERENCE.add_norm(x, 0.5, summed, weight, 1e-2))
    ops.add(on(ops, x), into=residual, scale=2)
    check(ops, residual, summed + 2 * x)
    both = ops.concat(on(ops, 30 * x), on(ops, x))
    for name, activation in ACTIVATIONS.items():
        expected = activation(both.cpu().float())
        check(ops, ops.activate(both, name, torch.inf, False), expected)
        up = x + 1 if name == "swiglu_oai" else x
        check(ops, ops.activate(both, name, torch.inf, True), expected.chunk(2, 1)[0] * up)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 19), (7, 7, 333)])
def test_pointwise(gpu_ops, dtype, shape):
    check_pointwise(gpu_ops(dtype), *shape)


def test_torch_compile_makes_the_same_ops_once_for_any_rows(gpu_ops, on_gpu, monkeypatch):
    """Without a GPU, Inductor would take a minute to make C++ that no server runs."""
    if not (on_gpu or EVERYTHING):
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    ops = gpu_ops(BF16, kind=CompiledOps)
    check_pointwise(ops, 3, 5, 19)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_pointwise(ops, 8, 5, 19)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(("rows", "heads", "width"), [(1, 1, 2), (29, 3, 70)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(gpu_ops, dtype, interleaved, rows, heads, width):
    ops, table = gpu_ops(dtype), torch.randn(50, width).to(dtype)
    positions = torch.randint(50, (rows,), dtype=torch.int32)
    expected = activations(rows, heads * (width + 1)).unflatten(1, (heads, -1))[..., 1:]
    x = on(ops, expected)
    REFERENCE.rope(expected, positions, table, interleaved)
    ops.rope(x, on(ops, positions), on(ops, table), interleaved)
    check(ops, x, expected)


@pytest.mark.parametrize("vocabulary", [1, 19, 2500])
def test_sample(gpu_ops, vocabulary):
    """Every setting in one call, extreme ones too."""
    extremes = [{"temperature": t} for t in (0, 1e-40, 1e38)] + [{"top_p": 1e-9}, {"top_k": 5000}]
    settings = (FILTERS + extremes) * (3 if vocabulary > 100 else 12)
    ops, how = gpu_ops(BF16), draws(len(settings))
    for row, filters in enumerate(settings):
        how[row] = (how[row]["key"], *draws(1, **filters)[0].tolist()[1:])
    logits = (torch.randn(len(how), vocabulary + 3) * 2 - 20)[:, :vocabulary]
    logits[:, 3::7] = -torch.inf
    keys, place = torch.randint(-(2**63), 2**63 - 1, (len(how),)), ops.device.torch_device
    assert ops.sample(logits.to(place), how).cpu().equal(REFERENCE.sample(logits, how))
    got = ops.sample(logits.to(place), how, keys.to(place))
    assert got.cpu().equal(REFERENCE.sample(logits, how, keys))


@pytest.mark.parametrize("filters", [{"temperature": 0}, {}, {"top_k": 3, "top_p": 0.5}])
def test_a_row_without_a_finite_top_has_no_token(gpu_ops, filters):
    ops, logits = gpu_ops(BF16), torch.zeros(4, 70)
    logits[0, 33], logits[1, 69], logits[2], logits[3, 7] = torch.nan, torch.inf, -torch.inf, 99
    assert ops.sample(logits.to(ops.device.torch_device), draws(4, **filters)).tolist() == [
        -1,
        -1,
        -1,
        7,
    ]
