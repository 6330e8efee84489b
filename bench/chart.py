"""Draws the figures of `bench.speed --json` as bars: llama.cpp, hybrid, and the machine's limit.

python -m bench.chart FIGURES.json docs/speed.svg
"""

import argparse
import json
from html import escape
from pathlib import Path
from typing import Any

LABELS, PANEL, BAR, ROW, TOP = 150, 350, 250, 42, 62
COLOURS = {"hybrid": "#0b7285", "llama": "#adb5bd", "limit": "#e9ecef"}
NAMES = {"hybrid": "hybrid", "llama": "llama.cpp", "limit": "the machine's limit"}


def text(x: float, y: float, words: str, weight: str = "normal") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{weight}">{escape(words)}</text>'


def bar(x: float, y: float, width: float, height: float, who: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height}" fill="{COLOURS[who]}"/>'


def draw(results: list[dict[str, Any]]) -> str:
    """Draws each bar as a share of its case's limit, so that small and large models share a scale."""
    width, height = LABELS + 2 * PANEL, TOP + ROW * len(results)
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for i, (who, name) in enumerate(NAMES.items()):
        parts += [bar(LABELS + 110 * i, 10, 12, 12, who), text(LABELS + 110 * i + 17, 20, name)]
    for column, phase in enumerate(("prefill", "decode")):
        x = LABELS + column * PANEL
        parts.append(text(x, TOP - 12, f"{phase.capitalize()}, tokens/s", "bold"))
        for row, result in enumerate(results):
            y, limit = TOP + row * ROW, result["limit"][phase]
            parts += [
                bar(x, y, BAR, 30, "limit"),
                text(x + BAR + 8, y + 20, f"{result[f'{phase}_ratio']:.2f}x", "bold"),
            ]
            for at, who in ((y, "hybrid"), (y + 15, "llama")):
                length = BAR * result[who][phase] / limit
                parts += [
                    bar(x, at, length, 15, who),
                    text(x + length + 4, at + 12, f"{result[who][phase]:.3g}"),
                ]
    parts += [text(8, TOP + row * ROW + 20, result["case"]) for row, result in enumerate(results)]
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"'
    return "\n".join([f'{opening} font-family="sans-serif" font-size="12">', *parts, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    args.out.write_text(draw(json.loads(args.figures.read_text())))
