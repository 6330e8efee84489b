from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from hybrid import hub
from hybrid.kernels.ops import Experts, Norm
from hybrid.kernels.reference import NumpyBackend
from hybrid.kernels.tensor import Type
from hybrid.kernels.weight_types import NOT_WEIGHTS
from hybrid.models.weights import load_weights
from hybrid.runtime.devices import open_host_backend
from hybrid.settings import Settings
from tests.support.gpu import assert_agrees, formats, gpu_backend, normal, random_tensor
from tests.support.steps import step_of

FLOATS = [Type.F32, Type.F16, Type.BF16]
BY_32 = [Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.IQ4_NL]
BY_256 = [Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.IQ4_XS]
LOW_BIT = [Type.Q1_0, Type.Q2_0, Type.PQ2_0, Type.TQ2_0]
WIDENED = sorted(set(Type) - NOT_WEIGHTS - {Type.F8_E4M3, *FLOATS, *BY_32, *BY_256, *LOW_BIT})
WIDTHS = (
    dict.fromkeys(FLOATS, 77) | dict.fromkeys(BY_32, 160) | dict.fromkeys(BY_256 + LOW_BIT + WIDENED, 512)
)
WIDTHS |= {Type.Q1_0: 384, Type.Q2_0: 320}
MANY = 17  # the fewest rows that the prefill kernel takes
EXACT, HALF = 2e-5, 1e-3  # float32 throughout; operands rounded to float16


def in_bytes(rows, width):
    """Inputs that int8 holds exactly, with another scale for each 32, so that prefill need round nothing."""
    codes = np.random.default_rng(0).integers(-127, 128, (rows, -(-width // 32), 32))
    codes[:, :, 5] = 127
    return np.float32(codes * normal(1, *codes.shape[:2], 1) / 64).reshape(rows, -1)[:, :width]


def product(tensors, x, up=None, normed=False, add=False):
    """Its output is a slice, with a row to spare, so that a stray write shows."""

    def compute(backend):
        outputs, program = sum(t.shape[0] for t in tensors), backend.program()
        out = backend.constant(normal(1, len(x) + 1, outputs + 3))
        weight = 2 ** normal(2, x.shape[1], scale=0.3)
        norm = Norm(backend.constant(weight), 1e-6) if normed else None
        args = (out[:, 1:-2], backend.constant(x / weight if normed else x), backend.matrix(*tensors))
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
    assert_agrees(
        product([w], normal(0, MANY, 77) if kind in FLOATS else in_bytes(MANY, WIDTHS[kind])), EXACT
    )
    assert not caplog.records


@pytest.mark.parametrize("kind", BY_32 + BY_256 + LOW_BIT + WIDENED, ids=lambda kind: kind.name)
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
    sizes = [(Type.Q6_K, 3), (Type.F16, 4), (Type.Q4_K, 7), (Type.Q4_K, 2 if rows == 10 else 60)]
    tensors = [random_tensor(kind, count, 256, seed=count) for kind, count in sizes]
    assert_agrees(product(tensors, in_bytes(rows, 256), normed=True, add=True), EXACT, gpu_tiles=True)


@pytest.mark.parametrize("rows", [1, MANY])
def test_swiglu_takes_two_types_and_rows_longer_than_a_tile(rows):
    gate, up = random_tensor(Type.Q4_0, 6, 4192), random_tensor(Type.Q8_0, 6, 4192)
    assert_agrees(product([gate], in_bytes(rows, 4192), up, normed=True), EXACT, gpu_tiles=True)


def test_a_row_of_a_short_step_is_bit_identical_to_that_row_alone():
    w, x = random_tensor(Type.Q4_K, 5, 1280), normal(0, 16, 1280)  # in three splits
    with gpu_backend(gpu_tiles=True) as backend:
        (together,), (alone,) = (product([w], rows, normed=True)(backend) for rows in (x, x[11:12]))
    np.testing.assert_array_equal(together[11, 1:-2], alone[0, 1:-2])


@pytest.mark.parametrize("rows", [1, MANY])
@pytest.mark.parametrize("scale", [1e9, 1e-9, 0])
def test_inputs_outside_float16s_range_keep_their_accuracy(scale, rows):
    compute = product([random_tensor(Type.Q8_0, 8, 64)], in_bytes(rows, 64) * np.float32(scale))
    assert_agrees(lambda backend: [compute(backend)[0][:-1, 1:-2]], HALF)


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0, Type.Q4_K, Type.Q6_K], ids=lambda kind: kind.name)
def test_prefill_in_int8_errs_no_more_than_the_cpu(kind):
    x = np.random.default_rng(0).standard_t(3, (MANY, 1024)).astype(np.float32)  # it has outliers
    compute = product([random_tensor(kind, 64, 1024)], x)
    with (
        closing(open_host_backend(load_weights(hub.resolve("demo")), Settings(backend="cpu"))) as cpu,
        gpu_backend() as gpu,
    ):
        exact, on_cpu, on_gpu = (compute(backend)[0] for backend in (NumpyBackend(), cpu, gpu))
        assert 0 < np.linalg.norm(on_gpu - exact) <= 1.02 * np.linalg.norm(on_cpu - exact)


def test_an_input_that_is_not_a_number_shows_in_its_own_row_of_prefill():
    x = in_bytes(MANY, 64)
    x[3, 40] = np.nan
    with gpu_backend() as backend:
        (out,) = product([random_tensor(Type.Q8_0, 8, 64)], x)(backend)
    assert np.flatnonzero(np.isnan(out).any(axis=1)).tolist() == [3]


@pytest.mark.parametrize("rows", [1, MANY])
def test_each_tensors_scale_applies_to_its_own_rows(rows):
    plain, x = random_tensor(Type.NVFP4, 5, 64), in_bytes(rows, 64)
    small, large = (replace(plain, scale=np.float32([scale])) for scale in (0.3, 7))
    assert_agrees(product([small, plain, large], x), EXACT)
    assert_agrees(product([small], x, up=large), EXACT)
    with gpu_backend() as backend:
        out, program = backend.buffer(1, 64), backend.program()
        program.embed(out, backend.table(large))
        program.run(step_of([3]))
        np.testing.assert_allclose(backend.read(out)[0], large.floats()[3], atol=EXACT)


def mixture(route, add=True, down=Type.F16):
    def compute(backend):
        shapes = [(Type.Q4_0, 32, 96), (Type.Q8_0, 32, 96), (down, 96, 32)]
        tensors = (replace(random_tensor(kind, 5, *shape), scale=normal(kind, 5)) for kind, *shape in shapes)
        out, shared = (backend.constant(normal(seed, len(route), 96, scale=0.3)) for seed in range(2))
        program, x = backend.program(), backend.constant(in_bytes(len(route), 96))
        program.experts(
            out, x, backend.constant(route), shared, Experts(5, 2, *map(backend.matrix, tensors)), add
        )
        program.run(step_of(len(route)))
        return [backend.read(out)]

    return compute


@pytest.mark.parametrize(("rows", "add"), [(1, True), (3, False), (34, True)])
def test_experts_match_when_one_is_crowded_one_unused_and_some_tie(rows, add):
    route = normal(3, rows, 6) + np.float32([0, 9, 0, -9, 0, 0])
    route[0, [0, 2, 4]] = 1
    assert_agrees(mixture(route, add), EXACT, gpu_tiles=rows == 34)


def test_experts_round_their_hidden_rows_to_int8_in_prefill():
    assert_agrees(mixture(normal(3, MANY, 6), down=Type.Q5_1), 1 / 127)


def test_a_router_gone_to_nan_gives_nan_and_reads_no_missing_expert():
    with gpu_backend() as backend:
        (out,) = mixture(np.float32([[np.nan] * 5 + [0]]))(backend)
        assert backend.read(backend.device.scratch("chosen", 1024, dtype=torch.int32))[:2].tolist() == [0, 1]
    assert np.isnan(out).all()
