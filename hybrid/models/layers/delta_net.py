"""Gated DeltaNet: a recurrent mixer, whose state does not grow with the text."""

from typing import Any

from hybrid.errors import ModelError
from hybrid.kernels.ops import Delta, Program
from hybrid.modelfile.metadata import Keys
from hybrid.models.builder import Builder
from hybrid.models.config import MAX_CONV_TAPS, MAX_HEAD_SIZE, Config
from hybrid.models.layers.block import Branch


class DeltaNet:
    def __init__(self, c: Config, build: Builder, sigmoid_gate: bool = False) -> None:
        heads, channels, width = c.value_heads, c.conv_channels, c.delta_width
        self.op = Delta(
            c.key_heads,
            heads,
            c.key_size,
            c.value_size,
            c.grouped,
            conv=build.constant(build.floats("ssm_conv1d", channels, c.conv_taps).T),
            a=build.vector("ssm_a", heads),
            dt_bias=build.vector("ssm_dt.bias", heads),
            norm=build.norm("ssm_norm", c.value_size),
            conv_state=build.state(c.conv_taps - 1, channels),
            state=build.state(heads, c.key_size, c.value_size),
            sigmoid_gate=sigmoid_gate,
        )
        rows = {"attn_qkv": channels, "attn_gate": width, "ssm_beta": heads, "ssm_alpha": heads}
        self.project = build.linear(c.hidden, rows)
        self.out = build.linear(width, {"ssm_out": c.hidden})
        self.projected = build.buffer("delta input", self.op.width)
        self.verified = build.verify_buffer(self.op.width)  # the same, kept for a commit
        self.scanned = build.buffer("delta output", width)

    def record(self, p: Program, branch: Branch, update: bool, last_row: bool) -> None:
        """out · delta(project · u)"""
        projected = self.projected if update else self.verified
        self.project.record(p, projected, branch.x, branch.norm)
        p.delta(self.scanned, projected, self.op, update)
        if last_row:
            p.last_row(*branch.live, self.scanned)
        self.out.record(p, branch.out, self.scanned, add=branch.add)

    def record_commit(self, p: Program) -> None:
        p.delta(None, self.verified, self.op, update=True)


def delta_sizes(keys: Keys, grouped: bool) -> dict[str, Any]:
    """`grouped` is the order of the value heads, unless the file has a key for it."""
    key_heads, value_heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
    width = keys.size("ssm.inner_size", least=value_heads, most=value_heads * MAX_HEAD_SIZE)
    if width % value_heads:
        raise ModelError(f"ssm.inner_size, {width}, is no multiple of ssm.time_step_rank, {value_heads}")
    if value_heads % key_heads:
        raise ModelError(f"{value_heads} DeltaNet value heads cannot share {key_heads} key heads evenly")
    return {
        "key_heads": key_heads,
        "value_heads": value_heads,
        "key_size": keys.size("ssm.state_size", most=MAX_HEAD_SIZE),
        "value_size": width // value_heads,
        "conv_taps": keys.size("ssm.conv_kernel", least=2, most=MAX_CONV_TAPS),
        "grouped": not keys.size("ssm.v_head_reordered", not grouped, least=0, most=1),
    }
