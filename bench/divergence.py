"""Measures what int8 activations and each KV type cost in accuracy, beside llama.cpp, on SmolLM2-135M.

Each is measured as the mean KL divergence from float32 arithmetic on the same file. Ours, with the default KV
type, may be at most 1.2 times llama.cpp's. In the F16 file only the rounding of keys and values shows, and
there the default may be no worse than `f16`. The model's rows are 576 wide, which K-quants cannot hold, so a
copy padded with zeros to 768 is measured too, as `wide`.

    python -m bench.divergence --llama path/to/llama.cpp/build/bin [CASE ...]

A case is [wide-]TYPE, which scores the second half of short windows, or [wide-]TYPE@DEPTH, which scores
192 positions after that many tokens.
"""

import argparse
import json
import pydoc_data.topics
import re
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
from hybrid.models.describe import describe
from hybrid.models.weights import Weights, load_weights
from hybrid.runtime.devices import open_host_backend
from hybrid.runtime.runner import Runner
from hybrid.settings import KV_TYPES, Settings

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = ("Q8_0", "Q4_K_M", "wide-Q4_K_M", "F16", "Q8_0@8000", "F16@8000")
TARGET = 1.2
WINDOW = 512
DEEP_ROWS, CONTEXT = 192, 8192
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
    program: Path | str, model: Path, text: Path, window: int, count: int, threads: int, last: int = 0
) -> tuple[list[list[int]], Floats]:
    """Returns llama.cpp's windows of the text, and its log-probabilities over the second half of each.

    With `last`, only that many rows are returned, from the end.
    """
    saved = text.with_suffix(".logits")
    sizes = ("-c", window, "-b", window, "--chunks", count, "-t", threads)
    call(program, "-m", model, "-f", text, *sizes, "--save-all-logits", saved)
    # "_logits_", three sizes and the tokens; then for each row a scale, a least value and 16-bit steps.
    window, vocab, count = np.fromfile(saved, np.int32, 3, offset=8).tolist()
    tokens = np.fromfile(saved, np.int32, count * window, offset=20).reshape(count, window)
    row = np.dtype([("scale", "f4"), ("least", "f4"), ("steps", "u2", vocab + vocab % 2)])
    rows = np.array(np.memmap(saved, row, "r", offset=20 + tokens.nbytes)[-last:])
    return tokens.tolist(), rows["steps"][:, :vocab] * rows["scale"][:, None] + rows["least"][:, None]


def our_logprobs(
    weights: Weights, settings: Settings, windows: list[list[int]], depth: int
) -> Iterator[Floats]:
    with closing(Runner(weights, open_host_backend(weights, settings), settings.kv_type)) as runner:
        for tokens in windows:
            runner.reset()
            runner.extend(tokens[:depth])
            yield from logprobs(runner, tokens[depth:-1])


def in_float(weights: Weights) -> Weights:
    """Dequantises the weights once, which the NumPy back end would otherwise do at every step."""
    tensors = {name: Tensor(name, Type.F32, t.floats().view(np.uint8)) for name, t in weights.tensors.items()}
    return replace(weights, tensors=tensors)


def floored(row: Floats) -> NDArray[np.float64]:
    """Clips log-probabilities from below as llama-perplexity does, so that the two compare fairly."""
    values = np.maximum(row.astype(np.float64) - row.max(), -FLOOR)
    return np.asarray(values - np.log(np.exp(values).sum()))


def divergences(path: Path, depth: int, args: argparse.Namespace) -> dict[str, NDArray[np.float64]]:
    """Returns the KL divergence at each position: llama.cpp's, and ours with each KV type."""
    program, weights = args.llama / "llama-perplexity", load_weights(path)
    window, count, last = (depth + DEEP_ROWS, 1, DEEP_ROWS - 1) if depth else (WINDOW, args.windows, 0)
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text")
        text.write_text(prose()[: 16 * window * count])  # llama-perplexity wants two windows at least
        windows, theirs = llama_logprobs(program, path, text, window, count, args.threads, last)
    depth, cpu = depth or WINDOW // 2, Settings(backend="cpu", threads=args.threads)
    exact = our_logprobs(in_float(weights), Settings(backend="numpy"), windows, depth)
    ours = [our_logprobs(weights, replace(cpu, kv_type=kind), windows, depth) for kind in KV_TYPES]
    rows = (map(floored, each) for each in zip(exact, theirs, *ours, strict=True))
    table = np.array([[np.exp(p) @ (p - q) for q in others] for p, *others in rows])
    return dict(zip(("llama.cpp", *KV_TYPES), table.T, strict=True))


def prose() -> str:
    """Returns text that every Python has: its language reference."""
    topics = pydoc_data.topics.topics
    return "".join(topics[name] for name in dict.fromkeys(("objects", "execmodel", "types", *topics)))


def parse_case(text: str) -> tuple[str, str, int]:
    """Returns a case's model, weight type and depth."""
    found, most = re.fullmatch(r"(wide-)?(\w+)(?:@(\d+))?", text), CONTEXT - DEEP_ROWS
    if not found or (found[3] and not DEEP_ROWS <= int(found[3]) <= most):
        raise argparse.ArgumentTypeError(f"{text!r} is not [wide-]TYPE[@DEPTH], {DEEP_ROWS} to {most} deep")
    return "smollm2-wide" if found[1] else "smollm2", found[2].upper(), int(found[3] or 0)


def weight_types(path: Path) -> str:
    facts = describe(load_weights(path).file)
    shares = {each: size["bytes"] / facts["size_bytes"] for each, size in facts["types"].items()}
    return ", ".join(f"{each} {share:.0%}" for each, share in shares.items() if share > 0.005)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", type=parse_case, default=[*map(parse_case, CASES)])
    parser.add_argument("--llama", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument(
        "--folder", type=Path, default=home() / "bench", help="where the quantised files stay"
    )
    parser.add_argument("--windows", type=int, default=3, help=f"of {WINDOW} tokens each")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    misses, kinds = [], [f"`{kind}`" for kind in KV_TYPES]
    header = ["File", "Types, by bytes", "After", "llama.cpp", *kinds, f"`{Settings.kv_type}` over llama.cpp"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name, kind, depth in args.cases:
        path = quantised(name, kind, args.folder, args.llama)
        found, after = divergences(path, depth, args), depth or WINDOW // 2
        ours, theirs = found[Settings.kv_type], found["llama.cpp"]
        ratio = ours.mean() / theirs.mean()
        error = (ours - ratio * theirs).std() / theirs.mean() / len(ours) ** 0.5
        means = [f"{each.mean():.3g}" for each in found.values()]
        cells = [path.stem, weight_types(path), f"{after:,}", *means, f"{ratio:.2f} ± {error:.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
        if not ratio <= TARGET:
            misses.append(f"{path.stem} after {after}: more than {TARGET} times llama.cpp's")
        if kind == "F16" and not ours.mean() <= found["f16"].mean():
            misses.append(f"{path.stem} after {after}: the default KV type is worse than f16")
    print("", *[f"MISSED in {miss}." for miss in misses] or ["The targets are met."], sep="\n")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
