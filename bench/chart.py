"""Draws the figures of `bench.speed --json` as bars: hybrid, each peer, and the machine's limit.

python -m bench.chart FIGURES.json docs/speed.svg
"""

import argparse
import json
from html import escape
from itertools import cycle
from pathlib import Path
from typing import Any

LABELS, PANEL, BAR, LINE, GAP, TOP = 210, 360, 250, 15, 12, 62
LETTER = 7  # about a character's width
OURS, PEERS, LIMIT = "#0b7285", ("#adb5bd", "#e8a34c", "#8c7ae6", "#74b816"), "#e9ecef"


def text(x: float, y: float, words: str, weight: str = "normal") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{weight}">{escape(words)}</text>'


def bar(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def draw(results: list[dict[str, Any]]) -> str:
    """Draws each bar as a share of its case's limit, so that small and large models share a scale."""
    ours, *peers = results[0]["servers"]
    colours = {ours: OURS, **dict(zip(peers, cycle(PEERS)))}
    row_height = LINE * len(colours) + GAP
    width, height = LABELS + 2 * PANEL, TOP + row_height * len(results)
    parts, x = [f'<rect width="{width}" height="{height}" fill="white"/>'], LABELS
    for name, colour in (colours | {"the machine's limit": LIMIT}).items():
        parts += [bar(x, 10, 12, 12, colour), text(x + 17, 20, name)]
        x += 36 + LETTER * len(name)
    for column, phase in enumerate(("prefill", "decode")):
        x = LABELS + column * PANEL
        parts.append(text(x, TOP - 12, f"{phase.capitalize()}, tokens/s, and {ours}'s ratio to each", "bold"))
        for row, result in enumerate(results):
            parts.append(bar(x, TOP + row * row_height, BAR, row_height - GAP, LIMIT))
            for line, (who, figures) in enumerate(result["servers"].items()):
                y = TOP + row * row_height + line * LINE
                if figures is None:
                    parts.append(text(x + 4, y + 12, f"{who} did not start"))
                    continue
                speed = figures[phase]
                length = BAR * min(speed / result["limit"][phase], 1)
                parts.append(bar(x, y, length, LINE, colours[who]))
                parts.append(text(x + length + 4, y + 12, f"{speed:.{int(speed < 100)}f}"))
                if who != ours:
                    parts.append(text(x + BAR + 40, y + 12, f"{figures[f'{phase}_ratio']:.2f}x", "bold"))
    middle = TOP + (row_height - GAP) / 2 + 4
    parts += [text(8, middle + row * row_height, result["case"]) for row, result in enumerate(results)]
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"'
    return "\n".join([f'{opening} font-family="sans-serif" font-size="12">', *parts, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    args.out.write_text(draw(json.loads(args.figures.read_text())))
