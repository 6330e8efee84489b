"""How long `run` waits for standard input, in real pipelines."""

import os
import shlex
import subprocess
import sys

import pytest

from hybrid.cli import main, screen, stdin
from tests.support.systems import needs_posix

WAIT = "from hybrid.cli import stdin; stdin.WAIT = 0.02; print(stdin.wait_for_stdin(needed=False))"
COMMAND = shlex.join([sys.executable, "-c", WAIT])
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows who writes to a pipe")


@needs_posix("sh")
@pytest.mark.parametrize(
    "wrap",
    [
        COMMAND,
        "sh -c " + shlex.quote(COMMAND + "; true"),
        *[f"timeout 120 {COMMAND}"] * (sys.platform == "linux"),
    ],
    ids=lambda command: "bare" if command == COMMAND else command.split()[0],
)
def test_a_slow_command_of_the_pipeline_is_waited_for(wrap):
    script = f"(read go; sleep 0.5; echo late) | {wrap}"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["sh", "-c", script], text=True, **pipes) as shell:
        assert "waiting for standard input" in shell.stderr.readline()
        assert shell.communicate("go\n") == ("True\n", "")


@needs_posix("sh")
@pytest.mark.parametrize(
    "script", [f"{COMMAND}; true", f"exec {COMMAND}"], ids=["inherited", "from the parent"]
)
def test_an_idle_input_that_no_command_feeds_is_given_up(script):
    reader, writer = os.pipe()
    with open(reader) as idle, open(writer, "w"):
        done = subprocess.run(["sh", "-c", script], stdin=idle, capture_output=True, text=True, timeout=120)
    assert done.stdout == "False\n" and "without standard input" in done.stderr


@linux_only
def test_a_pipeline_that_feeds_the_agent_is_not_waited_for():
    agent = f"import subprocess; subprocess.run({COMMAND + '; true'!r}, shell=True, start_new_session=True)"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as feed:
        done = subprocess.run(
            [sys.executable, "-c", agent], stdin=feed.stdout, capture_output=True, timeout=120
        )
    assert done.stdout == b"False\n"


@pytest.mark.parametrize(("late", "code"), [("", 0), ("too late", 1)])
def test_an_answer_that_left_out_late_input_is_a_failure(monkeypatch, capsys, late, code):
    monkeypatch.setattr(stdin, "WAIT", 0)
    monkeypatch.setattr("hybrid.host.stdin_source", lambda: "inherited")
    reader, writer = os.pipe()
    with open(reader) as idle, open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdin", idle)
        monkeypatch.setattr(screen.Screen, "close", lambda _: print(late, end="", file=pipe, flush=True))
        assert main(["run", "demo", "Hello", "--threads", "1"]) == code
    out, err = capsys.readouterr()
    assert out.startswith("Hello!") and ("came too late" in err) == bool(late)
