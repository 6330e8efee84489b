import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

DECODING = {"embed_rows", "matvec", "recur", "append", "queries", "attend_split", "combine"}
PREFILL = {"to_halves", "matmul", "activate", "prepare", "carry", "gated_norm", "attend_split"}


@pytest.mark.parametrize("card", [80, 89, 90])
def test_every_launch_compiles_within_shared_memory_and_decoding_never_spills(card, tmp_path):
    """In a process of its own: the compiler does not work while the interpreter is on."""
    command = [sys.executable, "-m", "bench.gpu_compile", "--json", f"--cards={card}"]
    result = subprocess.run(
        [*command, "--shapes", "0.8b", "4b", "27b"],
        cwd=Path(__file__).resolve().parents[2],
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
