import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

DECODING = {"embed_rows", "convert", "matvec", "recur", "append", "queries", "attend_split", "combine"}
PREFILL = {"matmul", "activate", "prepare", "carry", "gated_norm", "attend_split"}


@pytest.mark.slow
def test_every_launch_compiles_within_shared_memory_and_decoding_never_spills(tmp_path):
    """In a process of its own, as the interpreter stops the compiler. `.ci/run` compiles for more GPUs."""
    command = [sys.executable, "-m", "bench.gpu_compile", "--json", "--cards=86"]
    result = subprocess.run(
        [*command, "--shapes", "4b"],
        cwd=Path(__file__).resolve().parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    kernels = json.loads(result.stdout)
    assert {k["kernel"] for k in kernels if k["decoding"]} >= DECODING
    assert {k["kernel"] for k in kernels if not k["decoding"]} >= PREFILL
    assert not [k for k in kernels if k["decoding"] and k["spilled_bytes"]]
    assert [k["kernel"] for k in kernels].count("recur") == 1  # so committing rounds as decoding does
    # These grow by half or more if Triton unpacks through shared memory, or if warps repeat the scan's work.
    assert all(k["instructions_per_weight"] < 6 for k in kernels if k["kernel"] == "matvec")
    assert all(k["grids"] for k in kernels) and "4b: 9" in result.stderr
    assert all(k["tensor_instructions"] < 800 for k in kernels if k["kernel"] in ("prepare", "carry"))
