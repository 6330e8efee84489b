"""Turns figures into the rows of the benchmark's table, and judges them by their targets."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

OURS, LLAMA, IK, BEST = "hybrid", "llama.cpp", "ik_llama.cpp", "the best peer"
PEERS = (LLAMA, IK)
HEADER = ("Work", "Through", OURS, *PEERS, "Ratio", "Target", "Met")
RATES = "/s"  # how a unit ends if more of it is better


class Entrant(NamedTuple):
    """A server to measure: a program, its model's name, and the flags that set it apart."""

    program: str
    model: str
    flags: str = ""


class Ratio(NamedTuple):
    value: float
    of: str
    least: float | None = None
    most: float | None = None

    @property
    def target(self) -> str:
        return f"≥ {self.least:g}" if self.least else f"≤ {self.most:g}" if self.most else ""

    @property
    def met(self) -> bool:
        return (self.least or -float("inf")) <= self.value <= (self.most or float("inf"))


Figures = dict[str, float]
Results = dict[Entrant, Figures]  # an entrant that could not run its model has no figures
Row = list[str]


def amount(value: float, unit: str) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}".strip()


def row(work: str, through: str, ours: str, *ratios: Ratio, peers: Mapping[str, str] | None = None) -> Row:
    judged = [ratio for ratio in ratios if ratio.target]
    return [
        *(work, through, ours, *((peers or {}).get(peer, "") for peer in PEERS)),
        "; ".join(f"**{ratio.value:.2f}** {ratio.of}" for ratio in ratios),
        "; ".join(ratio.target for ratio in judged),
        "" if not judged else "yes" if all(ratio.met for ratio in judged) else "**no**",
    ]


def best(results: Results, program: str, figure: str, unit: str = RATES) -> Entrant | None:
    ran = [entrant for entrant in results if entrant.program == program and results[entrant]]
    return (max if unit.endswith(RATES) else min)(ran, key=lambda each: results[each][figure], default=None)


def versus(
    work: str,
    results: Results,
    figure: str,
    unit: str,
    least: Mapping[str, float | None] | None = None,
    own: Iterable[Ratio] = (),
    through: str = "HTTP",
) -> Row:
    """Sets the first entrant beside each peer at its best flags.

    `least` says how many times as fast it should be as a peer, or as BEST. `own` are ratios to no peer.
    """
    ours = next(iter(results.values()))[figure]
    cells = {entrant.program: "does not run it" for entrant in results}
    gains = {}
    for peer in PEERS:
        if entrant := best(results, peer, figure, unit):
            theirs = results[entrant][figure]
            cells[peer] = amount(theirs, "") + f" `{entrant.flags}`" * bool(entrant.flags)
            gains[peer] = ours / theirs if unit.endswith(RATES) else theirs / ours
    if gains:
        gains[BEST] = min(gains.values())
    targets = (least or {BEST: None}).items()
    ratios = [Ratio(gains[peer], f"times {peer}", target) for peer, target in targets if peer in gains]
    return row(work, through, amount(ours, unit), *own, *ratios, peers=cells)


def markdown(header: Sequence[str], rows: Iterable[Row]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
