"""Back end `cuda` for tests: on the GPU where there is one, and under Triton's interpreter elsewhere."""

import contextlib
import os
import sys
from unittest import mock

import numpy as np
import pytest

from hybrid.kernels.reference import NumpyBackend
from hybrid.kernels.tensor import Tensor, Type, dequantize
from hybrid.kernels.weight_types import quantize
from hybrid.runtime.devices import gpu_present

pytest.importorskip("triton")

# Older transformers hands the reference model's CPU tensors to these CUDA kernels, if they are installed.
sys.modules.update(fla=None, causal_conv1d=None)

ON_GPU = gpu_present() and not os.environ.get("TRITON_INTERPRET")
NAME = "cuda" if ON_GPU else "triton-interpreter"
ENVIRONMENT = {} if ON_GPU else {"TRITON_INTERPRET": "1"}


def triton_mode():
    return mock.patch.dict(os.environ, ENVIRONMENT)


# A kernel is made for the compiler or the interpreter on import, so tests take these modules from here.
with triton_mode():
    from triton.compiler.errors import CompilationError as CompilationError

    from hybrid.kernels.gpu import backend as backend
    from hybrid.kernels.gpu import formats as formats
    from hybrid.kernels.gpu import interpreter as interpreter
    from hybrid.kernels.gpu import limits as limits
    from hybrid.kernels.gpu import memory as memory
    from hybrid.kernels.gpu.device import FEW_ROWS as FEW_ROWS
    from hybrid.kernels.gpu.device import CudaDevice as CudaDevice
    from hybrid.kernels.gpu.device import Device as Device
    from hybrid.kernels.gpu.device import open_device
    from hybrid.runtime import gpu_check as gpu_check
    from hybrid.runtime import gpu_load as gpu_load


@contextlib.contextmanager
def gpu_backend(gpu_tiles=False):
    """With `gpu_tiles`, the interpreter cuts the work into the same programs as a GPU does."""
    with triton_mode(), contextlib.closing(backend.GpuBackend(open_device(0))) as opened:
        opened.device.coarse &= not gpu_tiles
        yield opened


def assert_agrees(compute, tolerance, gpu_tiles=False):
    """`compute(backend)` gives arrays. Each is within `tolerance` times its largest value of numpy's."""
    expected = compute(NumpyBackend())
    with gpu_backend(gpu_tiles) as opened:
        found = compute(opened)
    for index, (ours, right) in enumerate(zip(found, expected, strict=True)):
        assert np.isfinite(right).all()
        np.testing.assert_allclose(ours, right, 0, tolerance * np.abs(right).max(), err_msg=f"array {index}")
    return expected


def normal(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def random_tensor(kind, *shape, seed=0):
    """Any type: blocks of random bytes, of those whose values are of a usual size."""
    if kind in (Type.F32, Type.F16, Type.BF16):
        return Tensor("w", kind, quantize(normal(seed, *shape, scale=0.1), kind))
    random, block, size = np.random.default_rng(seed), kind.block, kind.block_bytes
    pool = random.integers(0, 256, (3000, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(dequantize(pool, kind)).max(axis=1)
    pool = pool[(peaks > 0.05) & (peaks < 2)]
    picks = random.integers(0, len(pool), (*shape[:-1], shape[-1] // block))
    return Tensor("w", kind, pool[picks].reshape(*shape[:-1], -1))


def tiny_hybrid(folder, kinds=("linear_attention", "full_attention")):
    """One layer of each kind, one head of each kind, and a draft head: the interpreter is slow."""
    from tests.support.models import build

    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    heads |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    layers = {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}
    return build(folder, "dense", mtp=True, **heads, **layers)


def draft_logits(runner, token, count):
    """The draft head's logits at each of some steps, which all go on with the same token."""
    steps = []
    runner.draft(token, lambda ids, logits: (steps.append(logits.copy()) or token, len(steps) < count))
    return np.array(steps)
