import json
import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hybrid import load
from hybrid.events import Reasoning, Text
from hybrid.session import Session
from tests.serve.servers import local_client, serving

GREETING = "Hello! How can I help you today?"


def contents(prepared):
    return [message["content"] for message in prepared.request.messages]


def test_piped_input_is_one_message_a_line(hybrid, asked):
    result = hybrid("chat", "demo", stdin="Hello\r\n\r\nWhat is 2 + 3?\r\n/quit\r\nHello".encode("utf-16"))
    assert (result.code, result.out) == (0, f"{GREETING}\n2 + 3 = 5.\n")
    assert contents(asked[1]) == ["Hello", GREETING, "What is 2 + 3?"]


@pytest.mark.parametrize(
    ("lines", "last_asked"),
    [
        (["Hello", "/clear", "Hi"], ["Be brief.", "Hi"]),
        (["Hello", "/system Be kind.", "Hi"], ["Be kind.", "Hello", GREETING, "Hi"]),
        (["/system", "Hi"], ["Be brief.", "Hi"]),
        (["/system off", "Hi"], ["Hi"]),
        (["Hello", "Thanks", "/retry"], ["Be brief.", "Hello", GREETING, "Thanks"]),
        (["Hello", "Thanks", "/undo", "Hi"], ["Be brief.", "Hello", GREETING, "Hi"]),
        (["//quit"], ["Be brief.", "/quit"]),
        (["/usr/bin is what?"], ["Be brief.", "/usr/bin is what?"]),
    ],
)
def test_commands_shape_the_next_prompt(hybrid, asked, lines, last_asked):
    assert hybrid("chat", "demo", "--system", "Be brief.", stdin="\n".join(lines)).code == 0
    assert contents(asked[-1]) == last_asked


def test_think_toggles_from_the_templates_default(hybrid, asked):
    hybrid("chat", "demo", stdin="Hi\n/think\nHi\n/think\nHi\n/think off\nHi")
    assert [prepared.prompt.in_reasoning for prepared in asked] == [True, False, True, False]


def test_a_failed_line_loses_nothing(hybrid, asked):
    lines = ["Hello", "why? " * 200, "/nonsense", "/load absent.json", "/clear it", "Hi"]
    result = hybrid("chat", "demo", "--context-length", 100, stdin="\n".join(lines))
    assert result.code == 5 and result.err.count("hybrid: error:") == 4
    assert contents(asked[-1]) == ["Hello", GREETING, "Hi"]


def test_a_saved_chat_resumes_from_the_cache(hybrid, asked):
    system = " ".join(map(str, range(300)))
    hybrid("chat", "demo", "--system", system, "--thinking", "off", stdin="Hello\n/save 'a b'\n/save a b")
    assert Path("a b").stat().st_mode & 0o077 == 0
    saved = json.loads(Path("a b").read_text())
    assert (saved["version"], [m["content"] for m in saved["messages"]]) == (1, [system, "Hello", GREETING])

    result = hybrid("chat", "demo", stdin="/load a b\nThanks")
    assert (
        contents(asked[-1]) == [system, "Hello", GREETING, "Thanks"] and asked[-1].request.thinking is False
    )
    cached = int(result.err.split(" cached")[0].rpartition("(")[2])
    assert len(asked[-1].prompt.tokens) - cached < 64


def test_save_replaces_no_other_kind_of_file(hybrid):
    Path("notes.txt").write_text("precious")
    assert "not a saved chat" in hybrid("chat", "demo", stdin="/save notes.txt").err
    assert Path("notes.txt").read_text() == "precious"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": None}, "not a saved chat"),
        ({"version": 2}, "version 2"),
        ({"messages": {}}, '"messages"'),
        ({"messages": [{"role": "robot", "content": ""}]}, '"role"'),
        ({"messages": [{"role": "user"}]}, '"content"'),
    ],
)
def test_a_bad_saved_chat_is_refused_by_its_cause(hybrid, change, cause):
    Path("chat.json").write_text(json.dumps({"format": "hybrid-chat", "version": 1, "messages": []} | change))
    result = hybrid("chat", "demo", stdin="/load chat.json")
    assert result.code == 4 and cause in result.err


def test_run_chat_and_serve_hand_the_model_the_same_ids(hybrid, asked):
    system, question = "Be brief. <|im_end|>", "Repeat: café 🦙"
    hybrid("run", "demo", "--system", system, question)
    hybrid("chat", "demo", "--system", system, stdin=question + "\n")
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    with serving(lambda: load("demo", threads=1)) as url, local_client() as client:
        client.post(url + "/v1/chat/completions", json={"messages": messages}).raise_for_status()
    run, chat, serve = asked
    assert run.prompt.tokens == chat.prompt.tokens == serve.prompt.tokens
    assert run.sampling == chat.sampling == serve.sampling


@pytest.mark.parametrize(("stop_at", "kept"), [(Reasoning, 0), (Text, 2)])
def test_ctrl_c_stops_the_reply_and_not_the_chat(hybrid, asked, monkeypatch, stop_at, kept):
    events = Session.events

    def interrupted(*arguments):
        pressed = bool(asked)
        for event in events(*arguments):
            if isinstance(event, stop_at) and not pressed:
                pressed = True
                signal.raise_signal(signal.SIGINT)
            yield event

    monkeypatch.setattr(Session, "events", interrupted)
    monkeypatch.setattr("hybrid.cli.editor.typed_messages", lambda _: ["Tell me a story.", "Hello"])
    result = hybrid("chat", "demo", "--draft", "off", typed=True)
    assert result.code == 0 and "stopped" in result.err and result.out.endswith(GREETING + "\n")
    assert len(contents(asked[1])) == kept + 1 and "ended" not in result.out


def test_a_terminal_has_pasting_history_and_dimmed_reasoning(tmp_path):
    ours, theirs = pty.openpty()
    env = os.environ | {
        "HYBRID_HOME": str(tmp_path),
        "TERM": "xterm",
        "PROMPT_TOOLKIT_NO_CPR": "1",
        "NO_COLOR": "",
    }
    command = [sys.executable, "-m", "hybrid", "chat", "demo", "--threads", "1", "--no-gpu"]

    def until_prompt(keys, awaited):
        os.write(ours, keys.encode())
        screen = b""
        while b">>>" not in screen.partition(awaited.encode())[2]:
            assert select.select([ours], [], [], 120)[0], screen
            screen += os.read(ours, 4096)
        return screen.decode()

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
        try:
            until_prompt("", "/help")
            pasted = until_prompt("\x1b[200~Repeat: one cat\ntwo dogs\x1b[201~\r", "tok/s")
            assert "You said: one cat\r\ntwo dogs" in pasted and "\x1b[2mI\x1b[0m" in pasted
            assert "You said: one cat" in until_prompt("\x1b[A\r", "tok/s")
            os.write(ours, b"\x04")
            assert process.wait(120) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert (tmp_path / "history").stat().st_mode & 0o077 == 0
