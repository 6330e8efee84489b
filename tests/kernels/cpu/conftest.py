import ctypes
import os
from pathlib import Path

import numpy as np
import pytest

from hybrid.kernels import cpu
from hybrid.kernels.cpu import CpuBackend, abi, storage, vision

# test_builds.py runs this folder's tests again on a library with sanitisers and an emulated AVX-512.
CHECKED_LIBRARY = os.environ.get("HYBRID_TEST_LIBRARY")


def library():
    try:
        return abi.load_library(CHECKED_LIBRARY and Path(CHECKED_LIBRARY))
    except OSError:
        if os.environ.get("CI"):
            raise
        return None


LIBRARY = library()


def from_malloc(size):
    """Memory whose bounds AddressSanitizer knows, unlike a mapping's."""
    address = ctypes.c_void_p()
    ctypes.CDLL(None).posix_memalign(ctypes.byref(address), ctypes.c_size_t(64), ctypes.c_size_t(size))
    ctypes.memset(address, 0, size)
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address.value), np.uint8)


@pytest.fixture(params=abi.runnable_isas(LIBRARY) if LIBRARY else [])
def open_cpu(request, monkeypatch):
    """Opens back ends on one of the instruction sets that this machine can run."""
    if CHECKED_LIBRARY:
        monkeypatch.setattr(cpu, "allocate", from_malloc)
        monkeypatch.setattr(vision, "allocate", from_malloc)
        monkeypatch.setattr(storage.Arena, "take", lambda self, size: from_malloc(size))
    return lambda threads=2, mapped=None: CpuBackend(LIBRARY, request.param, threads, mapped)
