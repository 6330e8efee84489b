"""Decides how long `hybrid run` waits for a standard input that is silent."""

import io
import math
import os
import sys
from typing import cast

from hybrid import host
from hybrid.cli import terminal

WAIT = 5.0  # seconds of silence before anything is said or decided
# How many such waits each source gets when the prompt has other parts. Some programs open a pipe to every
# child, and never write to it.
WAITS = {"pipeline": math.inf, "parent": 4, "inherited": 1}


def wait_for_stdin(needed: bool) -> bool:
    """Waits until standard input has data or ends. Returns False if it is not `needed`, and looks idle."""
    waits = 0
    while not sys.stdin.isatty() and not host.can_read(sys.stdin, WAIT):
        waits += 1
        # A command may write and end while its process is being looked for.
        if not needed and waits >= WAITS[host.stdin_source()] and not host.can_read(sys.stdin, 0):
            terminal.complain(
                "going on without standard input, which is idle; `-i -` waits for it", "warning"
            )
            return False
        if waits == 1:
            terminal.note("hybrid: waiting for standard input" + f"; `<{os.devnull}` skips it" * (not needed))
    return True


def stdin_has_data() -> bool:
    return host.can_read(sys.stdin, 0) and bool(cast(io.BufferedReader, sys.stdin.buffer).peek(1))
