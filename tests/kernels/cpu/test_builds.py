"""The C code as it cannot run here: on other instruction sets, and under the sanitisers."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from hybrid.kernels.cpu import abi
from tests.kernels.cpu.test_operations import FLOATS, QUANTISED
from tests.support.programs import program

HERE = Path(__file__).parent
SOURCE = HERE.parents[2] / "kernels" / "cpu" / "src"
FLAGS = ["-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-pthread"]
EMULATED = ("zen5", "avx512", "avxvnni")
PLAIN = ["-O0", "-DINLINE=static"]  # optimising the unrolled loops would take minutes


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux")
def test_the_operations_pass_under_the_sanitisers_and_on_emulated_vnni(tmp_path):
    program("gcc")
    checks = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    for source in SOURCE.glob("*/*.c"):
        emulate = ["-include", HERE / "emulate_vnni.h", "-mavx2", "-mfma", "-mf16c"]
        extra = ["-DEMULATE_VNNI", *(emulate if source.stem in EMULATED else ())]
        output("gcc", *FLAGS, *checks, *PLAIN, "-fPIC", *extra, "-c", source, cwd=tmp_path)
    library = tmp_path / "checked.so"
    output("gcc", "-shared", *checks, *tmp_path.glob("*.o"), "-lm", "-o", library)
    env = os.environ | {
        "HYBRID_TEST_LIBRARY": str(library),
        "LD_PRELOAD": output("gcc", "-print-file-name=libasan.so").strip(),
        # Fills every allocation with large numbers, so that a sum over unset memory always overflows.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_fill_byte=127:max_malloc_fill_size=1000000000",
    }
    tests = [*(set(HERE.glob("test_*.py")) - {Path(__file__)}), HERE.parent / "test_vision.py"]
    report = output(sys.executable, "-m", "pytest", "-vs", *tests, env=env)
    assert all(isa in report for isa in EMULATED) and "skipped" not in report


def test_neon_and_i8mm_agree_with_the_portable_path_under_qemu(tmp_path):
    compiler, qemu = program("aarch64-linux-gnu-gcc"), program("qemu-aarch64")
    binary, sources = tmp_path / "compare", [HERE / "compare_neon.c", *SOURCE.glob("*/*.c")]
    output(compiler, *FLAGS, *PLAIN, "-static", f"-I{SOURCE}", *sources, "-lm", "-o", binary)
    types = [f"{kind.value}:{kind.block}:{kind.block_bytes}" for kind in FLOATS + QUANTISED]
    types += (f"{number}:1:2" for number in abi.ROUNDED.values())
    for isa, cpu in {"neon": "neoverse-n1", "i8mm": "max"}.items():
        report = output(qemu, "-cpu", cpu, binary, *types, env=os.environ | {"ISA": isa})
        differences = dict(line.split() for line in report.splitlines())
        assert list(differences) == [*types, "delta", "attention", "int16-attention", "q8_0-attention"]
        assert {name: value for name, value in differences.items() if not float(value) < 1e-5} == {}


@pytest.mark.slow
def test_neons_prefill_loops_are_mostly_dot_products_and_do_not_spill():
    output(sys.executable, "-m", "bench.neon_loops", program("aarch64-linux-gnu-gcc"), cwd=HERE.parents[2])


def test_each_header_includes_what_it_uses():
    headers = [*SOURCE.glob("[oqr]*/*.h"), *(SOURCE / "isa" / name for name in ("vector.h", "rows.h"))]
    flags = ["-fsyntax-only", "-Werror=implicit-function-declaration", "-DISA=isa_portable", "-xc"]
    output(program("gcc"), *FLAGS, *flags, *headers)


def test_the_caller_spins_for_hundreds_of_microseconds_before_it_yields(tmp_path):
    output(program("gcc"), *FLAGS, f"-I{SOURCE}", HERE / "first_yield.c", "-o", tmp_path / "pool")
    assert 200 < int(output(tmp_path / "pool")) < 1000
