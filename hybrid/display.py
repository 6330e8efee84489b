"""Shows sizes and progress bars to a person."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


@contextmanager
def progress(label: str, total: int, done: int = 0, unit: str = "B") -> Iterator[Callable[[int], object]]:
    """Yields a function that counts work done. Short work shows nothing, and a log gets few updates."""
    from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

    interval = 0.2 if sys.stderr.isatty() else 5.0
    with tqdm(
        desc=label, total=total, initial=done, unit=unit, unit_scale=True, delay=0.5, mininterval=interval
    ) as bar:
        yield bar.update
