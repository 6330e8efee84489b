"""Packing in the background: its size, steps that run meanwhile, and the file's pages."""

import mmap
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest

from hybrid.kernels.cpu.storage import packed_size
from hybrid.kernels.tensor import Type
from tests.kernels.cpu.test_operations import each_type, multiply, packed, weights


@each_type
def test_packing_takes_the_planned_size_and_at_most_a_quarter_more_than_the_file(open_cpu, kind):
    w = weights(np.random.default_rng(11), kind, 32, 512)
    assert open_cpu().matrix(w).memory[0].nbytes == packed_size(w) <= 1.25 * w.data.nbytes


def test_a_step_that_pauses_the_packing_gives_the_same_bits(open_cpu):
    rng, backend = np.random.default_rng(0), open_cpu()
    w, x = weights(rng, Type.Q4_K, 70, 512), rng.normal(size=(3, 512))
    many = replace(w, data=np.broadcast_to(w.data, (3000, *w.data.shape)))
    backend.matrix(many)
    matrix = backend.matrix(w)
    early = multiply(backend, matrix, x, 70)
    backend.wait()
    assert not backend.loading
    np.testing.assert_array_equal(early, multiply(backend, matrix, x, 70))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size of one mapping")
def test_only_the_pages_around_a_packed_tensor_are_dropped(open_cpu, tmp_path):
    path, megabyte = tmp_path / "weights", 1 << 20
    w = weights(np.random.default_rng(0), Type.F32, 64, 256)
    path.write_bytes(w.data.tobytes() + bytes(12 * megabyte))
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    data = np.frombuffer(mapping, np.uint8)
    data[:: mmap.PAGESIZE].sum()
    packed(open_cpu(), replace(w, data=data[: w.data.nbytes].reshape(w.data.shape), mapping=mapping))
    (resident,) = (each.rss for each in psutil.Process().memory_maps() if each.path == str(path))
    assert 7 * megabyte < resident < 11 * megabyte
