import signal
import sys
from types import SimpleNamespace

import pytest

from hybrid.cli import main
from hybrid.session import Session
from tests.support.systems import WINDOWS


@pytest.fixture
def hybrid(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder with an empty HYBRID_HOME."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYBRID_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("HYBRID_DEBUG", raising=False)

    def run(*argv, stdin=b"", typed=False):
        (tmp_path / "stdin").write_bytes(stdin if isinstance(stdin, bytes) else stdin.encode())
        threads = ["--threads", "1"] if argv[:1] in [("run",), ("chat",), ("perplexity",), ("bench",)] else []
        with (tmp_path / "stdin").open() as piped:
            piped.isatty = lambda: typed
            monkeypatch.setattr(sys, "stdin", piped)
            if typed and WINDOWS:  # which would find that the file is no console
                monkeypatch.setattr("hybrid.host.windows.set_up_stream", lambda name: None)
            code = main([*map(str, argv[:1]), *threads, *map(str, argv[1:])])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield run
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture
def ctrl_c_at(monkeypatch):
    """Has Ctrl-C pressed once, at the first event of a kind."""

    def arrange(kind):
        events, pressed = Session.events, []

        def interrupted(*arguments):
            for event in events(*arguments):
                if isinstance(event, kind) and not pressed:
                    pressed.append(event)
                    signal.raise_signal(signal.SIGINT)
                yield event

        monkeypatch.setattr(Session, "events", interrupted)

    return arrange


@pytest.fixture
def asked(monkeypatch):
    """Every prepared request that a session goes on to serve."""
    seen, submit = [], Session.submit

    def spy(session, handle):
        seen.extend(handle.prompts)
        submit(session, handle)

    monkeypatch.setattr(Session, "submit", spy)
    return seen
