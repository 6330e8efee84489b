"""Builds the C kernels. Without a compiler the install goes on, unless HYBRID_REQUIRE_NATIVE is set."""

import os
from glob import glob

from setuptools import Extension, setup

# No contraction: a row must get the same bits from every loop that can compute it.
FLAGS = [
    "-std=gnu11",
    "-O3",
    "-g0",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-pthread",
]

native = Extension(
    "hybrid.kernels.cpu._native",  # a plain shared library, loaded through ctypes
    sources=sorted(glob("kernels/cpu/src/*.c")),
    depends=sorted(glob("kernels/cpu/src/*.h")),
    extra_compile_args=[*FLAGS, "-fno-strict-aliasing"],
    extra_link_args=["-pthread"],
    libraries=["m"],
    py_limited_api=True,
    optional=not os.environ.get("HYBRID_REQUIRE_NATIVE"),
)

setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
