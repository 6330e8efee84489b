"""How much memory this process may take, and how much a model needs."""

import logging
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hybrid.config import Config
from hybrid.errors import BackendError
from hybrid.settings import Settings
from hybrid.weights import Weights

log = logging.getLogger(__name__)

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
PROGRAM = 128 << 20  # the interpreter, its libraries and a tokenizer
CHUNK_ROWS = 256


@dataclass(frozen=True)
class Plan:
    """Sizes in bytes, on the host."""

    context_length: int
    weights: int
    weights_per_token: int  # what decoding one token reads
    state: int
    kv: int  # with the context full
    cache: int  # the prompt cache's budget
    buffers: int
    total: int
    available: int
    fits: bool  # whether `total` does
    runs: bool  # at all, if only from the file's mapping
    tokens_that_fit: int  # beside the weights and a full prompt cache, up to the context length


def show(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def figures(path: Path) -> dict[str, int]:
    """The `name number` lines of one of the kernel's files, in bytes. Empty if there is no such file."""
    try:
        lines = [line.split() for line in path.read_text().splitlines()]
    except OSError:
        return {}
    numbers = (words for words in lines if len(words) > 1 and words[1].isdecimal())
    return {name.rstrip(":"): int(n) * (1024 if unit == ["kB"] else 1) for name, n, *unit in numbers}


def machine_room() -> int:
    if (room := figures(PROC / "meminfo").get("MemAvailable")) is not None:
        return room
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if sys.platform == "darwin":  # the percentage that the system could hand out
        level = subprocess.run(["/usr/sbin/sysctl", "-n", "kern.memorystatus_level"], capture_output=True)
        if level.stdout.strip().isdigit():
            return total * int(level.stdout) // 100
    return total


def cgroup_rooms() -> Iterator[int]:
    """The room under each limit of this process's group and its ancestors. Cached files count as room."""
    try:
        groups = [line.split(":", 2) for line in (PROC / "self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in groups:
        if not controllers:
            root, names, prefix = CGROUPS, ("memory.max", "memory.current"), ""
        elif "memory" in controllers.split(","):
            root, names = CGROUPS / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes")
            prefix = "total_"
        else:
            continue
        leaf = Path(group.lstrip("/"))
        for folder in (leaf, *leaf.parents):
            try:
                limit, used = (int((root / folder / name).read_text()) for name in names)
            except (OSError, ValueError):  # hidden by the container, or "max"
                continue
            stat = figures(root / folder / "memory.stat")
            yield limit - used + stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)


def physical() -> int:
    """Room for allocations and mapped files together."""
    return max(0, min([machine_room(), *cgroup_rooms()]))


def available() -> int:
    """The bytes that this process can still allocate without swapping or passing a limit."""
    rooms, status = [physical()], figures(PROC / "self/status")
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            rooms.append(limit - status.get(used, 0))
    return max(0, min(rooms))


def weights_per_token(weights: Weights) -> int:
    """Leaves out the experts that are not chosen, an untied embedding table, and the draft head."""
    c, total = weights.config, 0
    for name, tensor in weights.tensors.items():
        if name.startswith(f"blk.{c.layers}.") or (name == "token_embd" and "output" in weights.tensors):
            continue
        total += tensor.data.nbytes * c.top_k // c.experts if name.endswith("_exps") else tensor.data.nbytes
    return total


def state_bytes(c: Config) -> int:
    return 4 * sum(c.recurrent) * (c.delta_width * c.key_size + (c.conv_taps - 1) * c.conv_channels)


def kv_bytes_per_token(c: Config, settings: Settings) -> int:
    layers = c.recurrent.count(False) + (c.mtp and settings.draft in ("auto", "mtp"))
    values = 2 * layers * c.kv_width
    if settings.kv_type == "q8_0":
        return values * 34 // 32
    return values * (4 if settings.backend == "numpy" else 2)


def buffer_bytes(c: Config) -> int:
    """An estimate of one chunk's activations and of the logits."""
    mixers = c.conv_channels + 2 * c.delta_width + 2 * c.q_width + 2 * c.kv_width
    return 4 * (CHUNK_ROWS * (6 * c.hidden + mixers + c.ffn + c.top_k * c.expert_ffn) + 32 * c.vocab)


def can_run(weights: Weights) -> bool:
    """The file is mapped already, so no `ulimit` counts it again. KV grows with use, and is left out."""
    private = state_bytes(weights.config) + buffer_bytes(weights.config)
    return weights_per_token(weights) + private <= physical() and private <= available()


def plan(weights: Weights, settings: Settings) -> Plan:
    """Arithmetic on the header: nothing is loaded, and nothing refused."""
    from hybrid.cache import default_ram_budget  # the cache sizes itself by this module

    c, room = weights.config, available()
    context, per_token = settings.context_length or c.context_length, kv_bytes_per_token(c, settings)
    size = sum(tensor.data.nbytes for tensor in weights.tensors.values())
    cache = default_ram_budget() if settings.cache_ram is None else settings.cache_ram
    buffers = buffer_bytes(c) + PROGRAM
    fixed = size + state_bytes(c) + cache + buffers
    return Plan(
        context_length=context,
        weights=size,
        weights_per_token=weights_per_token(weights),
        state=state_bytes(c),
        kv=context * per_token,
        cache=cache,
        buffers=buffers,
        total=fixed + context * per_token,
        available=room,
        fits=fixed + context * per_token <= room,
        runs=can_run(weights),
        tokens_that_fit=max(0, min(context, (room - fixed) // max(per_token, 1))),
    )


def report(p: Plan) -> str:
    rows = [
        ("weights", p.weights, f"{show(p.weights_per_token)} read for each token"),
        ("state", p.state, "recurrent, whatever the length"),
        ("KV", p.kv, f"at a context of {p.context_length} tokens; grows with use"),
        ("cache", p.cache, "checkpoints, at most (--cache-ram)"),
        ("buffers", p.buffers, "activations and the program, estimated"),
        ("total", p.total, ""),
        ("available", p.available, ""),
    ]
    if p.fits:
        verdict = "It fits."
    elif p.tokens_that_fit:
        verdict = f"It fits up to about {p.tokens_that_fit} tokens of context."
    elif p.weights + p.state + p.buffers <= p.available:
        verdict = "The model fits, but a full cache does not: lower --cache-ram."
    elif p.runs:
        verdict = "It does not fit whole: it runs from the file's mapping, more slowly."
    else:
        verdict = "It does not fit."
    return "\n".join([*(f"{name:<10}{show(n):>11}  {note}".rstrip() for name, n, note in rows), verdict])


def check_fit(weights: Weights, settings: Settings) -> None:
    """Refuses a model that cannot run even from its file's mapping."""
    if settings.gpu or settings.backend == "cuda":
        return
    c, room = weights.config, physical()
    read, private = weights_per_token(weights), state_bytes(c) + buffer_bytes(c)
    if not can_run(weights):
        raise BackendError(
            f"{weights.file.paths[0].name} does not fit in memory: it needs {show(read + private)} "
            f"({show(read)} of weights for each token, {show(private)} of state and buffers), and "
            f"{show(available())} is available; choose a smaller model or quantisation, or free some memory"
        )
    size = sum(tensor.data.nbytes for name, tensor in weights.tensors.items() if name != "token_embd")
    if size + private > room:
        log.warning(
            "%s of weights exceed the %s available: expect waits for the disk", show(size), show(room)
        )
