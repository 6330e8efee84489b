"""Markdown on a terminal, judged by what a terminal emulator shows in the end."""

import io
import os

import pyte
import pytest

from hybrid.cli import render, screen

WIDTH, HEIGHT = 40, 8


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def fileno(self):
        return 1

    def rows(self):
        emulator = pyte.HistoryScreen(WIDTH, HEIGHT, history=1000)
        pyte.Stream(emulator).feed(self.getvalue().replace("\n", "\r\n"))
        return [*emulator.history.top, *(emulator.buffer[y] for y in range(HEIGHT))]

    def text(self):
        rows = ("".join(row[x].data for x in range(WIDTH)).rstrip() for row in self.rows())
        return "\n".join(rows).rstrip()


@pytest.fixture
def shown(monkeypatch):
    """Streams a text to a terminal, drawing after every piece."""
    monkeypatch.setattr(os, "get_terminal_size", lambda _: os.terminal_size((WIDTH, HEIGHT)))
    monkeypatch.setattr(render, "FRAME", 0)
    monkeypatch.setattr(render, "REST", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)

    def show(text, step=3, plain=False, close=True):
        monkeypatch.setattr("sys.stdout", terminal := Terminal())
        view = screen.open_view(terminal, plain)
        for at in range(0, len(text), step):
            view.write(text[at : at + step])
        if close:
            view.close()
        return terminal

    return show


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("**a** and `b`\n\n# Title\nc", "a and b\n\nTitle\n\nc"),
        ("seventeen " * 5, "seventeen seventeen seventeen seventeen\nseventeen"),
        (r"2**3 and 3**2, C:\me\.ssh, $a_{i}*b_{i}$", None),
        (r"src\*.py $_.a $_.b char *p, *q; int* r", None),
        ("**API**s, **Note:**This", "APIs, Note:This"),
        ("1. a\n   ```\nif b:\n  c\n   ```\n2. d", " 1 a\n   if b:\n     c\n 2 d"),
        ("```py main.py\nx\n```", "py main.py\nx"),
        ("42.", None),
        ("$$\n- 3x\n+ 2\n$$", None),
        ("<b>x</b> &amp; [red]y https://a.example", None),
        ("3. a\n7. b\n\t- c\n\nend", " 3 a\n 7 b\n    • c\n\nend"),
        ("[a](https://a.example)", "a (https://a.example)"),
        ("\x1b[2Ja", "␛[2Ja"),
        ("|a" * 12 + "|\n" + "|-" * 12 + "|", None),
    ],
)
def test_a_streamed_reply_is_drawn_without_losing_text(shown, text, expected):
    assert shown(text).text() == (expected or text)


def test_a_block_taller_than_the_screen_shows_its_end_and_then_appears_once(shown):
    code = "\n".join(f"if x:\n    y = {i}" for i in range(10))
    assert shown(f"Here:\n```python\n{code}", step=20, close=False).text().endswith("y = 9")
    terminal = shown(f"Here:\n```python\n{code}\n```\nDone", step=20)
    assert terminal.text() == f"Here:\n\n{code}\n\nDone"
    keyword, name = (terminal.rows()[2][x] for x in (0, 3))
    assert keyword.fg != name.fg


def test_a_table_folds_a_long_word(shown):
    assert shown(f"|a|b|\n|-|-|\n|{'x' * 70}|y|\n|x|", step=30).text().count("x") == 71


def test_plain_shows_the_exact_text(shown):
    assert shown("**a**\n- b", plain=True).getvalue() == "**a**\n- b\n"
