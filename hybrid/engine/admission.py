"""Tells whether the host has memory for the sequences that are to run together."""

from collections.abc import Mapping
from dataclasses import replace

from hybrid import host
from hybrid.cache import PrefixCache
from hybrid.runtime.fallback import FallbackRunner
from hybrid.runtime.layout import snapshot_layout

REPLY_TOKENS = 2048  # of a reply that memory is set aside for at a time
MARGIN = 64 << 20  # bytes that are left free for parsing, threads, replies and a sequence's next block


def has_room(runner: FallbackRunner, cache: PrefixCache, lengths: Mapping[int, int], extra: int = 0) -> bool:
    """Returns whether each place can grow to its length, beside a full cache and `extra` bytes.

    Only the host's layers count, since a GPU's placement has set memory aside for every sequence.
    """
    c, mtp = runner.config, runner.mtp and not runner.placement.gpu_layers
    layout = snapshot_layout(
        replace(c, recurrent=c.recurrent[: runner.placement.cpu_layers]), "cpu", runner.kv_type, mtp
    )
    needed = extra + MARGIN + max(0, cache.tree.budget - cache.nbytes)
    for slot, length in lengths.items():
        sequence = runner.sequences.get(slot)
        needed += 0 if sequence else layout.state_bytes
        needed += layout.kv_bytes * max(0, length - (sequence.capacity if sequence else 0))
    return needed <= host.available()
