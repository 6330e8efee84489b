import numpy as np
import pytest
import torch

from hybrid.kernels.ops import Experts, Norm
from hybrid.kernels.tensor import Type
from tests.support.gpu import assert_agrees, formats, gpu_backend, normal, random_tensor
from tests.support.steps import step_of

FLOATS = [Type.F32, Type.F16, Type.BF16]
BY_32 = [Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.IQ4_NL]
BY_256 = [Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.IQ4_XS]
WIDENED = [kind for kind in Type if kind in formats.FORMATS and kind not in FLOATS + BY_32 + BY_256]
WIDTHS = dict.fromkeys(FLOATS, 77) | dict.fromkeys(BY_32, 160) | dict.fromkeys(BY_256 + WIDENED, 512)
MANY = 17  # the fewest rows that the prefill kernel takes
EXACT, HALF = 2e-5, 1e-3  # float32 throughout; operands rounded to float16


def product(tensors, x, up=None, normed=False, add=False):
    """Its output is a slice, with a row to spare, so that a stray write shows."""

    def compute(backend):
        outputs, program = sum(t.shape[0] for t in tensors), backend.program()
        out = backend.constant(normal(1, len(x) + 1, outputs + 3))
        norm = Norm(backend.constant(1 + normal(2, x.shape[1], scale=0.2)), 1e-6) if normed else None
        args = (out[:, 1:-2], backend.constant(x), backend.matrix(*tensors))
        if up:
            program.swiglu(*args, backend.matrix(up), norm)
        else:
            program.matmul(*args, norm, add)
        program.run(step_of(len(x)))
        return [backend.read(out)]

    return compute


@pytest.mark.parametrize("kind", WIDTHS, ids=lambda kind: kind.name)
def test_every_type_is_read_directly(kind, caplog):
    w = random_tensor(kind, 19, WIDTHS[kind])
    with gpu_backend() as backend:
        out, program = backend.buffer(19, WIDTHS[kind]), backend.program()
        program.embed(out, backend.table(w))
        program.run(step_of(range(18, -1, -1)))
        np.testing.assert_allclose(backend.read(out), w.floats()[::-1], atol=EXACT)
    assert_agrees(product([w], normal(0, 1, WIDTHS[kind])), EXACT)
    assert_agrees(product([w], normal(0, MANY, WIDTHS[kind])), EXACT if kind in FLOATS else HALF)
    assert not caplog.records


@pytest.mark.parametrize("kind", BY_32 + BY_256 + WIDENED, ids=lambda kind: kind.name)
def test_weights_take_about_their_size_in_the_file_or_five_bits_each(kind):
    w = random_tensor(kind, 64, 4096)
    with gpu_backend() as backend:
        (part,) = backend.matrix(w)
        assert part.data.nbytes <= (64 * 4096 * 5 / 8 if kind in WIDENED else 1.1 * w.data.nbytes)
        assert part.data.nbytes == formats.packed_bytes(w)


def test_a_type_without_a_kernel_is_converted_and_logged_once(caplog, monkeypatch):
    monkeypatch.delitem(formats.FORMATS, Type.IQ2_XS)
    tensors = [random_tensor(Type.IQ2_XS, 5, 256, seed=seed) for seed in (0, 1)]
    assert_agrees(product(tensors, normal(0, 1, 256)), HALF)
    assert [record.getMessage().count("IQ2_XS") for record in caplog.records] == [1]


@pytest.mark.parametrize("rows", [10, 65])
def test_a_stack_of_mixed_types_is_normed_and_added_in_a_gpus_tiles(rows):
    sizes = [(Type.Q6_K, 3), (Type.Q4_K, 7), (Type.Q4_K, 2 if rows == 10 else 60)]
    tensors = [random_tensor(kind, count, 256, seed=count) for kind, count in sizes]
    assert_agrees(product(tensors, normal(0, rows, 256), normed=True, add=True), HALF, gpu_tiles=True)


@pytest.mark.parametrize("rows", [1, MANY])
def test_swiglu_takes_two_types_and_rows_longer_than_a_tile(rows):
    gate, up = random_tensor(Type.Q4_0, 6, 4192), random_tensor(Type.Q8_0, 6, 4192)
    assert_agrees(product([gate], normal(0, rows, 4192), up, normed=True), 2 * HALF, gpu_tiles=True)


def test_a_row_of_a_short_step_is_bit_identical_to_that_row_alone():
    w, x = random_tensor(Type.Q4_K, 5, 256), normal(0, 16, 256)
    with gpu_backend() as backend:
        (together,), (alone,) = (product([w], rows, normed=True)(backend) for rows in (x, x[11:12]))
    np.testing.assert_array_equal(together[11, 1:-2], alone[0, 1:-2])


@pytest.mark.parametrize("rows", [1, MANY])
@pytest.mark.parametrize("scale", [1e9, 1e-9, 0])
def test_inputs_outside_float16s_range_keep_their_accuracy(scale, rows):
    compute = product([random_tensor(Type.Q8_0, 8, 64)], normal(0, rows, 64, scale=scale))
    assert_agrees(lambda backend: [compute(backend)[0][:-1, 1:-2]], HALF)


def test_a_norm_may_write_over_its_input():
    def compute(backend):
        x, program = backend.constant(normal(0, 4, 100)), backend.program()
        program.norm(x[:, 10:], x[:, 10:], Norm(backend.constant(normal(1, 90)), 1e-6))
        program.run(step_of(3))
        return [backend.read(x)]

    assert_agrees(compute, EXACT, gpu_tiles=True)


def mixture(route):
    def compute(backend):
        shapes = [(Type.Q4_0, 32, 96), (Type.Q8_0, 32, 96), (Type.Q5_1, 96, 32)]
        layer = Experts(5, 2, *(backend.matrix(random_tensor(kind, 5, *shape)) for kind, *shape in shapes))
        out, x, shared = (backend.constant(normal(seed, len(route), 96, scale=0.3)) for seed in range(3))
        program = backend.program()
        program.experts(out, x, backend.constant(route), shared, layer)
        program.run(step_of(len(route)))
        return [backend.read(out)]

    return compute


@pytest.mark.parametrize("rows", [1, 3, 34])
def test_experts_match_when_one_is_crowded_one_unused_and_some_tie(rows):
    route = normal(3, rows, 6) + np.float32([0, 9, 0, -9, 0, 0])
    route[0, [0, 2, 4]] = 1
    assert_agrees(mixture(route), 2 * HALF, gpu_tiles=rows == 34)


def test_a_router_gone_to_nan_gives_nan_and_reads_no_missing_expert():
    with gpu_backend() as backend:
        (out,) = mixture(np.float32([[np.nan] * 5 + [0]]))(backend)
        assert backend.read(backend.device.scratch("chosen", 1024, dtype=torch.int32))[:2].tolist() == [0, 1]
    assert np.isnan(out).all()
