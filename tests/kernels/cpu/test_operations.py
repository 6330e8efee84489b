"""Each operation against the NumPy back end, on every instruction set that can run here."""

import functools
import math
from dataclasses import replace

import numpy as np
import pytest

from hybrid.errors import BackendError
from hybrid.kernels.cpu import storage
from hybrid.kernels.kv_types import kv_as, kv_floats
from hybrid.kernels.ops import EMBEDDED, Attention, Experts, Memory, Norm, Span
from hybrid.kernels.reference import NumpyBackend
from hybrid.kernels.tensor import Tensor, Type, dequantize
from hybrid.kernels.weight_types import NOT_WEIGHTS, quantize
from tests.support.steps import frequencies_by_axis, step_of

HALVES = [Type.F16, Type.BF16]
FLOATS = [Type.F32, *HALVES]
QUANTISED = [kind for kind in Type if kind.block > 1 and kind not in NOT_WEIGHTS]
each_type = pytest.mark.parametrize("kind", FLOATS + QUANTISED, ids=lambda kind: kind.name)


@functools.cache
def blocks(kind):
    """Random blocks, and blocks of one extreme byte. Those whose scales make them absurd are dropped."""
    size = kind.block_bytes
    pool = np.random.default_rng(0).integers(0, 256, (6000, size), dtype=np.uint8)
    for i in range(600):
        pool[i] = (0x00, 0x7F, 0x80, 0xFF, 0x77)[i % 5]
        pool[i, slice(0, 4) if i % 2 else slice(-4, None)] = np.float16([2e-3, 2e-3]).view(np.uint8)
    with np.errstate(all="ignore"):
        largest = abs(dequantize(pool, kind)).max(axis=1)
    return pool[(largest > 1e-3) & (largest < 20)]


def weights(rng, kind, *shape):
    if kind in FLOATS:
        values = rng.normal(size=shape).astype(np.float32)
        return Tensor("w", kind, quantize(values, kind))
    picks = rng.integers(len(blocks(kind)), size=math.prod(shape) // kind.block)
    return Tensor("w", kind, blocks(kind)[picks].reshape(*shape[:-1], -1))


def columns_for(kind):
    """More than one slab, and where the type allows, not a whole number of them."""
    return {1: 301, 32: 352, 64: 320, 128: 384, 256: 512}[kind.block]


def whole_bytes(rng, rows, columns):
    """Activations that int8 holds exactly, so that only a wrong weight can make a difference."""
    x = rng.integers(-127, 128, (rows, columns)).astype(np.float32)
    x[:, ::32] = 127
    x[0], x[1:2] = 127, -127  # the most that a 16-bit partial sum must take
    return x


def narrow_bytes(rng, rows, columns):
    """The same for Winograd's product, whose bytes reach 128 on one side of zero, and 112 on the other."""
    x = rng.integers(-128, 113, (rows, columns)).astype(np.float32)
    x[0:2], x[2:4], x[4:6] = -128, 112, x[4:6].clip(-112)
    x[:, 5::256], x[:, 200::256] = -128, 112
    x[4:6, 5::256] = -112
    x[1::2] *= -1
    return x


def whole_halves(rng, rows, columns, largest):
    """The same for int16, in which each run's largest value makes its unit 1."""
    x = whole_bytes(rng, rows, columns)
    x[:, ::64] = largest
    return x


def filled(backend, values):
    buffer = backend.buffer(*values.shape)
    buffer[...] = values
    return buffer


def new_state(backend, *shape):
    return backend.allocate([shape], [], "auto").states[0]


def new_kv(backend, heads, size, kv_type):
    return backend.allocate([], [(2, heads, size)], kv_type).kvs[0]


def run(backend, rows, record, start=0, **memory):
    program = backend.program()
    record(program)
    program.run(step_of(rows, start, **memory))


def packed(backend, *tensors):
    """Loads a matrix and waits for it, or a run might read the file's layout."""
    matrix = backend.matrix(*tensors)
    backend.wait()
    return matrix


def multiply(backend, matrix, x, width):
    out = backend.buffer(len(x), width)
    run(backend, len(x), lambda p: p.matmul(out, filled(backend, x), matrix))
    return out


@pytest.fixture
def rounding(monkeypatch):
    """Has matrices of any size multiplied in int16."""
    monkeypatch.setattr(storage, "LEAST_ROUNDED", 0)


@pytest.mark.parametrize(
    ("kind", "rounded"),
    [pytest.param(kind, False, id=kind.name) for kind in FLOATS + QUANTISED]
    + [pytest.param(kind, True, id=f"int16-{kind.name}") for kind in HALVES],
)
def test_a_matmul_is_that_of_the_dequantised_weights_however_it_is_run(open_cpu, request, kind, rounded):
    rng = np.random.default_rng(1)
    w = weights(rng, kind, 37, columns_for(kind))
    backend, mapped = open_cpu(), open_cpu(threads=1, mapped="weights")
    zen5 = backend.detail.startswith("zen5")  # where Winograd's product narrows the activations
    if rounded:
        request.getfixturevalue("rounding")
        w = Tensor("w", kind, quantize(np.rint(32 * w.floats()) / 32, kind))
        x = whole_halves(rng, 39, w.shape[1], 16382 if zen5 else 32765)
    else:
        x = (narrow_bytes if zen5 and kind == Type.Q4_K else whole_bytes)(rng, 39, w.shape[1])
    matrix = packed(backend, w)
    got = multiply(backend, matrix, x, 37)
    dense = w.floats().astype(np.float64)
    assert (abs(got - x @ dense.T) <= 3e-6 * (abs(x) @ abs(dense).T)).all()
    for rows in (*range(1, 12), 15, 17, 31, 33):
        np.testing.assert_array_equal(multiply(backend, matrix, x[:rows], 37), got[:rows])
    np.testing.assert_array_equal(multiply(mapped, mapped.matrix(w), x, 37), got)


@pytest.mark.parametrize("kind", [Type.IQ2_XS, Type.IQ2_S], ids=lambda kind: kind.name)
def test_the_largest_iq2_weights_are_summed_exactly_on_both_sides_of_16_bits(open_cpu, kind):
    block = np.full((3, kind.block_bytes), 0xFF, np.uint8)
    block[:, :2] = np.float16([1]).view(np.uint8)
    w, backend = Tensor("w", kind, block), open_cpu()
    assert (w.floats() == -43 * 31 / 8).all()
    x = np.zeros((64, 16, 4, 2, 2), np.float32)  # by row, run, quad and half of a partial sum
    for row in range(64):  # 43 * 762 is the last sum that fits
        half = x[row, row % 16, :, row // 16 % 2]
        half[...] = 90
        half[0] = 127, 760 + row % 5 - 127 - 6 * 90
    x[32:] *= -1
    x, matrix = x.reshape(64, 256), packed(backend, w)
    for rows in (x, *np.split(x, 16), *np.split(x, 64)):
        np.testing.assert_allclose(multiply(backend, matrix, rows, 3), rows @ w.floats().T, rtol=1e-6)


@pytest.mark.parametrize("kind", HALVES, ids=lambda kind: kind.name)
@pytest.mark.parametrize(("outliers", "share"), [(1, 0.5), (30, 0.8)])
def test_int16_matmuls_err_less_than_rounding_the_activations_to_float16(
    open_cpu, rounding, kind, outliers, share
):
    rng, backend = np.random.default_rng(13), open_cpu()
    w, x = weights(rng, kind, 64, 600), rng.normal(size=(20, 600)).astype(np.float32)
    x[:, 7::150] *= outliers
    dense = w.floats().astype(np.float64).T
    ours, halves = multiply(backend, packed(backend, w), x, 64), x.astype(np.float16) @ dense
    assert np.linalg.norm(ours - x @ dense) < share * np.linalg.norm(halves - x @ dense)


@pytest.mark.parametrize("size", [1e-6, 1, 1.4037, 6e4])
def test_int16_sums_do_not_overflow_where_weights_and_activations_are_parallel(open_cpu, rounding, size):
    x, backend = (
        np.float32(size * np.concatenate([np.ones((1, 512)), -np.eye(1, 512), np.zeros((1, 512))])),
        open_cpu(),
    )
    w = Tensor("w", Type.F16, quantize(x, Type.F16))
    np.testing.assert_allclose(multiply(backend, packed(backend, w), x, 3), x @ w.floats().T, rtol=2e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_16_bit_weight_that_is_not_finite_is_not_rounded_away(open_cpu, rounding, bad):
    w, backend = np.ones((2, 256), np.float16), open_cpu()
    w[1, 77] = bad
    out = multiply(backend, packed(backend, Tensor("w", Type.F16, w.view(np.uint8))), np.ones((1, 256)), 2)
    assert np.isfinite(out).tolist() == [[True, False]]


@pytest.mark.parametrize("kind", [Type.NVFP4, Type.F16], ids=lambda kind: kind.name)
def test_each_tensor_of_a_matrix_has_its_own_scale(open_cpu, kind):
    rng, backend = np.random.default_rng(14), open_cpu()
    plain, x = [weights(rng, kind, 5, 128) for _ in range(2)], rng.normal(size=(3, 128))
    scaled = replace(plain[0], scale=np.float32([0.25]))
    got, unscaled = (multiply(backend, packed(backend, w, plain[1]), x, 10) for w in (scaled, plain[0]))
    np.testing.assert_array_equal(got, unscaled * np.repeat([0.25, 1], 5))
    out = backend.buffer(1, 128)
    run(backend, [3], lambda p: p.embed(out, packed(backend, scaled)))
    np.testing.assert_allclose(out[0], scaled.floats()[3], rtol=1e-6)


def test_an_embedding_is_exact_though_its_matrix_is_rounded(open_cpu):
    w, backend = weights(np.random.default_rng(2), Type.F16, 2048, 256), open_cpu()
    out, matrix = backend.buffer(1, 256), packed(backend, w)
    assert matrix.memory[0].nbytes <= storage.packed_size(w) <= 1.01 * w.data.nbytes
    run(backend, [2047], lambda p: p.embed(out, matrix))
    np.testing.assert_array_equal(out[0], w.floats()[2047])


@each_type
def test_an_embedding_is_the_dequantised_row(open_cpu, kind):
    w, backend = weights(np.random.default_rng(2), kind, 37, columns_for(kind)), open_cpu()
    tokens = [36, 0, 17, 9]
    for table in (packed(backend, w), backend.table(w)):
        out, program = backend.buffer(4, w.shape[1]), backend.program()
        program.embed(out, table)
        program.run(step_of(tokens))
        np.testing.assert_allclose(out, w.floats()[tokens], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("rows", [1, 133, 265])
def test_stacked_types_share_a_normed_input_and_add_to_the_output(open_cpu, rows):
    def compute(backend):
        rng = np.random.default_rng(3)
        kinds = (Type.Q4_K, Type.F16, Type.Q8_0, Type.IQ2_XS)
        w = packed(backend, *(weights(rng, kind, 19, 256) for kind in kinds))
        x, out = filled(backend, rng.normal(size=(rows, 256))), filled(backend, np.full((rows, 76), 50.0))
        hidden, norm = backend.buffer(rows, 19), Norm(backend.constant(rng.uniform(0.5, 2, 256)), 1e-6)
        gate, up = (packed(backend, weights(rng, kind, 19, 256)) for kind in (Type.Q5_0, Type.Q6_K))
        run(backend, rows, lambda p: (p.matmul(out, x, w, norm, True), p.swiglu(hidden, x, gate, up, norm)))
        return out, hidden

    for got, wanted in zip(compute(open_cpu()), compute(NumpyBackend()), strict=True):
        assert np.linalg.norm(got - wanted) < 0.025 * np.linalg.norm(wanted)


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q4_0, Type.F16])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_an_activation_that_is_not_finite_is_not_rounded_away(open_cpu, rounding, kind, bad):
    backend, x = open_cpu(), np.ones((2, 256), np.float32)
    x[1, 77] = bad
    out = multiply(backend, packed(backend, weights(np.random.default_rng(4), kind, 8, 256)), x, 8)
    assert np.isfinite(out[0]).all() and not np.isfinite(out[1]).any()


def test_swiglu_is_accurate_for_gates_of_any_size(open_cpu):
    gates = np.float32([-1e30, *np.linspace(-100, 100, 299), 1e30])[:, None]
    backend = open_cpu()
    gate, up = (packed(backend, Tensor("w", Type.F32, w.view(np.uint8))) for w in (gates, gates * 0 + 2))
    out = backend.buffer(1, len(gates))
    run(backend, 1, lambda p: p.swiglu(out, filled(backend, np.ones((1, 1))), gate, up))
    x = gates.T.astype(np.float64)
    wanted = 2 * x * np.exp(-np.logaddexp(0, -x))
    assert (abs(out - wanted) <= 4e-7 * abs(wanted) + 1e-37 * abs(x)).all()


@pytest.mark.parametrize("shapes", [[], [(5,), (3, 70), (2, 3, 37)], [(3, 6144), (16, 128, 128)] * 3])
def test_states_are_read_together_as_they_were_written(open_cpu, shapes):
    backend, rng = open_cpu(), np.random.default_rng(0)
    states, values = (
        [new_state(backend, *shape) for shape in shapes],
        [rng.normal(size=shape) for shape in shapes],
    )
    for state, value in zip(states, values, strict=True):
        state.write(np.asfortranarray(value))
    copies = backend.read_states(states)
    for state, value, copy in zip(states, values, copies, strict=True):
        state.write(np.zeros(state.shape, np.float32))
        np.testing.assert_array_equal(copy, value.astype(np.float32), strict=True)
        assert not state.read().any()
    for later, copy in zip(backend.read_states(states), copies, strict=True):
        assert not later.any() and copy.any()


def attention(backend, heads, kv_heads, size, gated, kv_type, held, chunks):
    rng, kv = np.random.default_rng(6), new_kv(backend, kv_heads, size, kv_type)
    norms = [Norm(backend.constant(rng.uniform(0.5, 2, size)), 1e-6) if gated else None for _ in range(2)]
    layer = Attention(
        heads,
        kv_heads,
        size,
        gated,
        *norms,
        backend.constant(frequencies_by_axis(rng.uniform(0, 1, size // 4))),
        0,
    )
    kv.reserve(held + sum(chunks))
    kv.write(0, rng.normal(size=(held, 2, kv_heads, size)).astype(np.float16))
    x = filled(backend, rng.normal(size=(sum(chunks), layer.q_width + 2 * kv_heads * size)))
    out = backend.buffer(len(x), heads * size)
    for at, rows in zip(np.cumsum([0, *chunks]).tolist(), chunks, strict=False):
        run(
            backend,
            rows,
            lambda p, at=at: (p.append_kv(x[at:], layer), p.attend(out[at:], x[at:], layer)),
            held + at,
            kvs=[kv],
        )
    return out, kv_floats(kv.read(0, held + sum(chunks)))


@pytest.mark.parametrize(
    "layer",
    [
        (*sizes, kv)
        for sizes in [(6, 2, 64, True), (3, 3, 20, False), (2, 1, 10, True)]
        for kv in ("auto", "f16")
    ]
    + [(4, 1, 64, True, "q8_0"), (1, 1, 96, False, "q8_0")],
    ids=str,
)
def test_attention_matches_the_reference_and_itself_across_pages(open_cpu, layer):
    whole = attention(open_cpu(threads=1), *layer, 230, [110])
    pieces = attention(open_cpu(threads=3), *layer, 230, [1, 20, 7, 1, 81])
    for a, b, wanted in zip(whole, pieces, attention(NumpyBackend(), *layer, 230, [110]), strict=True):
        np.testing.assert_array_equal(a, b)
        np.testing.assert_allclose(a, wanted, atol=0.06 if "q8_0" in layer else 0.005)


@pytest.mark.parametrize("rows", [25, 49, 97, 145])
def test_attention_gives_bit_identical_results_however_its_queries_are_shared_out(open_cpu, rows):
    layer = (4, 1, 32, True, "auto", 200)
    wanted = attention(open_cpu(threads=1), *layer, [1] * rows)[0]
    for threads in (1, 2, 5, 16):
        np.testing.assert_array_equal(attention(open_cpu(threads=threads), *layer, [rows])[0], wanted)


def test_attention_merges_more_pages_than_one_wave_holds(open_cpu):
    got, wanted = (attention(b, 2, 1, 16, True, "auto", 17_000, [2])[0] for b in (open_cpu(), NumpyBackend()))
    np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "error", "add"),
    [(Type.F16, 1e-5, True), (Type.F32, 1e-5, False), (Type.Q8_0, 0.03, True)],
    ids=str,
)
def test_experts_match_the_reference_whatever_rows_run_together(open_cpu, kind, error, add):
    def compute(backend, rows):
        rng = np.random.default_rng(7)
        merged, down = weights(rng, kind, 9, 64, 96), weights(rng, kind, 9, 96, 32)
        if not add:
            merged, down = (replace(w, scale=np.float32(rng.uniform(0.5, 2, 9))) for w in (merged, down))
        parts = (merged.rows(slice(0, 32)), merged.rows(slice(32, 64)), down)
        layer = Experts(9, 3, *(packed(backend, part) for part in parts))
        out, x, route, shared = (filled(backend, rng.normal(size=(21, n))) for n in (96, 96, 10, 96))
        shared *= 300
        run(backend, rows, lambda p: p.experts(out, x, route, shared, layer, add))
        return out[:rows]

    got, wanted = compute(open_cpu(), 21), compute(NumpyBackend(), 21)
    assert np.linalg.norm(got - wanted) < error * np.linalg.norm(wanted)
    np.testing.assert_array_equal(compute(open_cpu(threads=1, mapped="weights"), 1), got[:1])


def test_shift_carries_a_row_and_last_row_narrows_the_rest(open_cpu):
    backend = open_cpu()
    x, out, carry = filled(backend, np.arange(6.0).reshape(3, 2)), backend.buffer(3, 2), new_state(backend, 2)
    carry.write(np.float32([7, 8]))
    unit = Norm(backend.constant(np.ones(2)), 0)
    run(backend, 3, lambda p: (p.shift(out, x, 0, True), p.last_row(x), p.norm(x, x, unit)), states=[carry])
    assert out.tolist() == [[7, 8], [0, 1], [2, 3]] and carry.read().tolist() == [4, 5]
    np.testing.assert_allclose(x, [np.float32([4, 5]) / math.sqrt(20.5), [2, 3], [4, 5]], rtol=1e-6)


def test_nothing_out_of_bounds_reaches_the_c_code(open_cpu):
    backend = open_cpu()
    table, program = packed(backend, weights(np.random.default_rng(8), Type.F32, 5, 8)), backend.program()
    with pytest.raises(ValueError, match="shape"):
        program.matmul(backend.buffer(2, 4), backend.buffer(2, 8), table)
    program.embed(backend.buffer(2, 8), table)
    for tokens in ([], [5], [-2], [0, 0, 0]):
        with pytest.raises(ValueError, match="a run takes"):
            program.run(step_of(tokens))
    with pytest.raises(ValueError, match="shape"):
        program.run(step_of([EMBEDDED]))
    for rows in (range(0), range(1, 3), range(-1, 1)):
        with pytest.raises(ValueError, match="span"):
            program.run(replace(step_of(2), spans=(Span(Memory(), 0, rows),)))
    with pytest.raises(ValueError, match="shape"):
        run(
            backend, 1, lambda p: p.shift(None, backend.buffer(1, 8), 0, True), states=[new_state(backend, 7)]
        )
    with pytest.raises(ValueError, match="do not fit"):
        new_kv(backend, 1, 8, "f16").write(0, np.zeros((1, 2, 1, 8), np.float16))
    with pytest.raises(BackendError, match="I8"):
        packed(backend, Tensor("w", Type.I8, np.zeros((2, 8), np.uint8)))
    backend.close()
    with pytest.raises(BackendError, match="closed"):
        program.run(step_of(1))


def attend_over(backend, kv_type, held, x):
    """Attends with rows of `[q | k | v]`, with no norm or rotation, after the keys and values `held`."""
    size = x.shape[1] // 3
    kv = new_kv(backend, 1, size, kv_type)
    layer = Attention(1, 1, size, False, None, None, backend.constant(np.zeros((3, 1))), 0)
    kv.reserve(len(held) + len(x))
    kv.write(0, held)
    rows, out = filled(backend, x), backend.buffer(len(x), size)
    run(
        backend, len(x), lambda p: (p.append_kv(rows, layer), p.attend(out, rows, layer)), len(held), kvs=[kv]
    )
    return out, kv.read(len(held), len(held) + len(x))


@pytest.mark.parametrize("sharpness", [0, 1, 5])
@pytest.mark.parametrize("outliers", [1, 10])
def test_int16_attention_is_no_less_accurate_than_float16(open_cpu, sharpness, outliers):
    rng, channels = np.random.default_rng(9), np.where(np.arange(128) % 40 == 7, outliers, 1)
    held = np.float32(rng.normal(size=(600, 2, 1, 128)) * channels)
    x = rng.normal(size=(24, 3, 128)) * channels
    x[:, 0] *= sharpness / outliers
    right = attend_over(NumpyBackend(), "auto", held, x.reshape(24, -1))[0]
    ours, halves = (attend_over(open_cpu(), kind, held, x.reshape(24, -1))[0] for kind in ("auto", "f16"))
    assert np.linalg.norm(ours - right) <= np.linalg.norm(halves - right)


@pytest.mark.parametrize("kv_type", ["auto", "q8_0"])
@pytest.mark.parametrize("scale", [0, 1e-3, 1, 3e4])
def test_integer_sums_do_not_overflow_where_everything_is_alike(open_cpu, kv_type, scale):
    held, x = np.full((300, 2, 1, 256), scale, np.float32), np.full((20, 768), scale)
    held[:150, 0] *= -1
    held[:150, 1] *= 0.5
    got, wanted = (attend_over(b, kv_type, held, x)[0] for b in (open_cpu(), NumpyBackend()))
    np.testing.assert_allclose(got, wanted, rtol=2e-3)


@pytest.mark.parametrize("kv_type", ["auto", "q8_0"])
@pytest.mark.parametrize("outliers", [1, 1000])
def test_many_queries_get_the_bits_of_single_ones_with_operands_at_their_limits(open_cpu, kv_type, outliers):
    """Winograd's product adds an element of a query to one of a key, and a weight to one of a value."""
    rng, backend = np.random.default_rng(12), open_cpu()
    rows = rng.normal(size=(560, 3, 256))
    rows[:, :, :4] = outliers * rng.choice([-1, 0, 0, 1], (560, 3, 4)) * rng.uniform(1, 1.3, (560, 3, 1))
    rows[:, :2] *= rng.uniform(0, 30, (560, 2, 1)) / outliers
    held, x = np.float32(rows[:520, 1:, None]), rows[520:].reshape(40, -1)
    together, stored = attend_over(backend, kv_type, held, x)
    held = np.concatenate([kv_as(held, stored.dtype.type), stored])
    alone = [attend_over(backend, kv_type, held[: 520 + i], x[i : i + 1])[0][0] for i in range(40)]
    np.testing.assert_array_equal(together, alone)


def test_int16_rows_are_those_that_the_host_would_make(open_cpu):
    rng = np.random.default_rng(10)
    x = np.float32(rng.normal(size=(30, 3, 1, 48)) * np.logspace(-8, 6, 30)[:, None, None, None])
    stored = attend_over(open_cpu(), "auto", x[:1, 1:], x.reshape(30, -1))[1]
    assert stored.dtype == np.int16 and stored.nbytes == 2 * x[:, 1:].size
    for rows in (stored, kv_as(x[:, 1:], np.int16)):
        assert (abs(kv_floats(rows) - x[:, 1:]) <= 2e-4 * abs(x[:, 1:]).max(-1, keepdims=True)).all()


@pytest.mark.parametrize("kv_type", ["auto", "q8_0"])
@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_attention_passes_a_nan_on_to_the_rows_that_see_it_and_no_others(open_cpu, kv_type, part):
    x = np.ones((3, 3, 32))
    x[1, part, 20] = np.nan
    out = attend_over(open_cpu(), kv_type, np.ones((5, 2, 1, 32), np.float32), x.reshape(3, -1))[0]
    assert np.isfinite(out).all(axis=1).tolist() == [True, False, part == 0]
