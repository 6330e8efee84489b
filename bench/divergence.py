"""Measures what int8 activations cost in accuracy, for us and llama.cpp, on SmolLM2-135M's weights.

Each is measured as the mean KL divergence from float32 arithmetic on the same quantised file. Ours may be
at most 1.2 times llama.cpp's. The model's rows are 576 wide, which K-quants cannot hold, so a copy
padded with zeros to 768 is measured too. Another column is ours with `--kv-type q8_0`.

    python -m bench.divergence --llama path/to/llama.cpp/build/bin
"""

import argparse
import json
import pydoc_data.topics
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from hybrid import hub
from hybrid.convert import convert
from hybrid.convert.source import read_tensors
from hybrid.host import home
from hybrid.kernels.tensor import Floats, Tensor, Type
from hybrid.measure.perplexity import logprobs
from hybrid.modelfile.describe import describe
from hybrid.modelfile.weights import Weights, load_weights
from hybrid.runtime.devices import open_host_backend
from hybrid.runtime.runner import Runner
from hybrid.settings import Settings

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = [("smollm2", "Q8_0"), ("smollm2", "Q4_K_M"), ("smollm2-wide", "Q4_K_M")]
TARGET = 1.2
WINDOW = 512
FLOOR = 16  # llama-perplexity stores nothing further below the likeliest token


def widen(source: Path, out: Path) -> None:
    """Pads the model with zero columns and heads until every row is a multiple of 256 wide."""
    config = json.loads((source / "config.json").read_text())
    hidden, heads, kv_heads = (
        config[key] for key in ("hidden_size", "num_attention_heads", "num_key_value_heads")
    )
    wide, size = hidden + -hidden % 256, hidden // heads
    sizes = {hidden: wide, kv_heads * size: kv_heads * size * wide // hidden}
    tensors = {}
    for name, tensor in read_tensors(source).items():
        values = tensor.floats() * ((hidden / wide) ** 0.5 if "norm" in name else 1)
        tensors[name] = np.pad(values, [(0, sizes.get(n, n) - n) for n in values.shape])
    save_file(tensors, out / "model.safetensors")
    config |= {
        "hidden_size": wide,
        "head_dim": size,
        "num_attention_heads": wide // size,
        "num_key_value_heads": kv_heads * wide // hidden,
        "rms_norm_eps": config["rms_norm_eps"] * hidden / wide,
    }
    (out / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, out / name)


def quantised(name: str, kind: str, folder: Path, llama: Path) -> Path:
    path = folder / f"{name}-{kind}.gguf"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            scratch, source = Path(temporary), hub.safetensors_folder(MODEL)
            if name.endswith("wide"):
                widen(source, scratch)
            convert(scratch if name.endswith("wide") else source, scratch / "f16.gguf", "f16", name)
            call(llama / "llama-quantize", scratch / "f16.gguf", scratch / "out.gguf", kind)
            (scratch / "out.gguf").replace(path)
    return path


def call(*command: object) -> None:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-2000:]}")


def llama_logprobs(
    program: Path | str, model: Path, text: Path, window: int, count: int, threads: int
) -> tuple[list[list[int]], Floats]:
    """Returns llama.cpp's windows of the text, and its log-probabilities over the second half of each."""
    saved = text.with_suffix(".logits")
    sizes = ("-c", window, "-b", window, "--chunks", count, "-t", threads)
    call(program, "-m", model, "-f", text, *sizes, "--save-all-logits", saved)
    # "_logits_", three sizes and the tokens; then for each row a scale, a least value and 16-bit steps.
    window, vocab, count = np.fromfile(saved, np.int32, 3, offset=8).tolist()
    tokens = np.fromfile(saved, np.int32, count * window, offset=20).reshape(count, window)
    row = np.dtype([("scale", "f4"), ("least", "f4"), ("steps", "u2", vocab + vocab % 2)])
    rows = np.fromfile(saved, row, offset=20 + tokens.nbytes)
    return tokens.tolist(), rows["steps"][:, :vocab] * rows["scale"][:, None] + rows["least"][:, None]


def our_logprobs(weights: Weights, settings: Settings, windows: list[list[int]]) -> Iterator[Floats]:
    with closing(Runner(weights, open_host_backend(weights, settings), settings.kv_type)) as runner:
        for tokens in windows:
            runner.reset()
            runner.extend(tokens[: len(tokens) // 2])
            yield from logprobs(runner, tokens[len(tokens) // 2 : -1])


def in_float(weights: Weights) -> Weights:
    """Dequantises the weights once, which the NumPy back end would otherwise do at every step."""
    tensors = {name: Tensor(name, Type.F32, t.floats().view(np.uint8)) for name, t in weights.tensors.items()}
    return replace(weights, tensors=tensors)


def floored(row: Floats) -> NDArray[np.float64]:
    """Clips log-probabilities from below as llama-perplexity does, so that the two compare fairly."""
    values = np.maximum(row.astype(np.float64) - row.max(), -FLOOR)
    return np.asarray(values - np.log(np.exp(values).sum()))


def divergences(path: Path, text: Path, args: argparse.Namespace) -> NDArray[np.float64]:
    """Returns the KL divergence of ours, llama.cpp's, and ours with a Q8_0 KV cache: [3, positions]."""
    program, weights = args.llama / "llama-perplexity", load_weights(path)
    windows, theirs = llama_logprobs(program, path, text, WINDOW, args.windows, args.threads)
    exact = our_logprobs(in_float(weights), Settings(backend="numpy"), windows)
    cpu = Settings(backend="cpu", threads=args.threads)
    ours, small = (our_logprobs(weights, replace(cpu, kv_type=kind), windows) for kind in ("f16", "q8_0"))
    rows = (map(floored, each) for each in zip(exact, ours, theirs, small, strict=True))
    return np.array([[np.exp(p) @ (p - q) for q in others] for p, *others in rows]).T


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--llama", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument(
        "--folder", type=Path, default=home() / "bench", help="where the quantised files stay"
    )
    parser.add_argument("--windows", type=int, default=3, help=f"of {WINDOW} tokens each")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    ratios = []
    print(f"{'file':<22}{'ours':>10}{'llama.cpp':>11}{'ratio':>14}{'q8_0 KV':>10}  weight types, by bytes")
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text")  # prose that every Python has: its language reference
        text.write_text("".join(pydoc_data.topics.topics[name] for name in ("objects", "execmodel", "types")))
        for name, kind in CASES:
            path = quantised(name, kind, args.folder, args.llama)
            ours, theirs, small = divergences(path, text, args)
            ratios.append(ratio := ours.mean() / theirs.mean())
            error = (ours - ratio * theirs).std() / theirs.mean() / len(ours) ** 0.5
            facts = describe(load_weights(path).file)
            shares = {each: size["bytes"] / facts["size_bytes"] for each, size in facts["types"].items()}
            types = ", ".join(f"{each} {share:.0%}" for each, share in shares.items() if share > 0.005)
            print(
                f"{path.stem:<22}{ours.mean():10.6f}{theirs.mean():11.6f}{ratio:7.2f} ± {error:.2f}"
                f"{small.mean():10.6f}  {types}",
                flush=True,
            )
    print(f"The target, a ratio of at most {TARGET}, is {'met' if max(ratios) <= TARGET else 'MISSED'}.")
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
