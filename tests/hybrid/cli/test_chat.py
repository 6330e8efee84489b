import json
import os
import re
import select
import subprocess
import sys
from pathlib import Path

import pyte
import pytest
from prompt_toolkit.document import Document

from hybrid import load
from hybrid.cli import conversation, saved
from hybrid.cli.editor import Completions, SavedMessages
from hybrid.events import Reasoning, Text
from tests.support import scripted
from tests.support.servers import local_client, serving
from tests.support.systems import is_private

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
        (['"""', "/quit", "", "  b", '"""', "/bye", "Hi"], ["Be brief.", "/quit\n\n  b"]),
        (['/system """a', 'b"""', "/?", '"""Hi"""'], ["a\nb", "Hi"]),
        (['"""a""" is what?'], ["Be brief.", '"""a""" is what?']),
        (['"""never', "closed"], ["Be brief.", '"""never\nclosed']),
        (["Thanks", "Hello", "/drop 1", "Hi"], ["Be brief.", "Hello", GREETING, "Hi"]),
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
    assert is_private(Path("a b"))
    saved = json.loads(Path("a b").read_bytes())
    assert (saved["version"], [m["content"] for m in saved["messages"]]) == (1, [system, "Hello", GREETING])

    result = hybrid("chat", "demo", stdin="/load a b\nThanks")
    assert (
        contents(asked[-1]) == [system, "Hello", GREETING, "Thanks"] and asked[-1].request.thinking is False
    )
    cached = int(result.err.split(" cached")[0].rpartition("(")[2])
    assert len(asked[-1].prompt.tokens) - cached < 64


def saved_texts():
    return sorted([turn["content"] for turn in chat.turns] for _, chat in saved.recent())


def test_continue_resumes_the_last_chat_with_its_model_from_the_cache(hybrid, asked):
    assert hybrid("chat", "--continue").code == 3 and hybrid("chat").code == 2
    system = " ".join(map(str, range(300)))
    hybrid("chat", "demo", "--system", system, stdin="Hello")
    hybrid("chat", "demo", "--no-save", stdin="A secret")
    result = hybrid("chat", "--continue", stdin="Thanks")
    assert contents(asked[-1]) == [system, "Hello", GREETING, "Thanks"]
    cached = int(result.err.split(" cached")[0].rpartition("(")[2])
    assert len(asked[-1].prompt.tokens) - cached < 64
    (path,) = saved.folder().iterdir()
    assert is_private(path) and is_private(path.parent)


def test_resume_lists_the_chats_and_takes_a_number(hybrid, asked):
    hybrid("chat", "demo", stdin="Hello\n/clear\nCount to 5.")
    (saved.folder() / "torn.json").write_text("{")
    listed = hybrid("chat", "--resume")
    assert [line.split("  ")[-1] for line in listed.out.splitlines()] == ["Hello", "Count to 5."]
    assert listed.code == 0 and "torn.json" in listed.err
    assert hybrid("chat", "--resume", stdin="3").code == 2
    hybrid("chat", "--resume", stdin="2\nThanks")
    assert contents(asked[-1]) == ["Hello", GREETING, "Thanks"]


def test_a_message_that_got_no_reply_is_saved_and_can_be_retried(hybrid):
    assert hybrid("chat", "demo", "--context-length", 4, stdin="Hello").code == 5
    assert hybrid("chat", "--continue", stdin="/retry").out == GREETING + "\n"


def test_two_processes_that_continue_one_chat_both_keep_their_turns(hybrid):
    def said(*texts):
        return conversation.Conversation(turns=tuple({"role": "user", "content": text} for text in texts))

    first = saved.Autosave("demo")
    first.write(said("a"))
    saved.Autosave("demo", first.path).write(said("a", "b"))
    first.write(said("a", "c"))
    assert saved_texts() == [["a", "b"], ["a", "c"]]


def test_a_chat_that_cannot_be_saved_warns_once_and_goes_on(hybrid):
    saved.folder().parent.mkdir()
    saved.folder().touch()
    result = hybrid("chat", "demo", stdin="Hello\nHello")
    assert (result.code, result.out.count(GREETING), result.err.count("not being saved")) == (0, 2, 1)


@pytest.mark.parametrize("answer", ["y", "", None], ids=["agreed", "declined", "piped"])
def test_a_full_context_drops_turns_only_when_told_to(hybrid, asked, monkeypatch, answer):
    turns = [{"role": role, "content": f"{role} {i}"} for i in range(20) for role in ("user", "assistant")]
    conversation.save("long.json", conversation.Conversation("Be brief.", False, tuple(turns)), "demo")
    lines = ["/load long.json", "Hello"]
    monkeypatch.setattr("hybrid.cli.editor.typed_messages", lambda *_, **__: lines)
    typed = answer is not None
    result = hybrid(
        "chat", "demo", "--context-length", 200, typed=typed, stdin=answer if typed else "\n".join(lines)
    )
    assert ("Drop the oldest" in result.err) == typed
    assert [turn["content"] for turn in turns] + ["Hello"] in saved_texts()
    if answer:
        kept = contents(asked[0])
        assert (
            kept[0] == "Be brief." and kept[1].startswith("user") and kept[-2:] == ["assistant 19", "Hello"]
        )
        assert 100 < len(asked[0].prompt.tokens) <= 150
    else:
        assert not asked and "/drop" in result.err


@pytest.mark.parametrize(
    ("typed", "added"),
    [
        ("/lo", ["/load"]),
        ("/load my n", ["otes.json"]),
        ("/save fol", ["der/"]),
        ("see ./fo", ["lder/"]),
        ("a ", []),
    ],
)
def test_tab_completes_commands_and_file_names(hybrid, typed, added):
    Path("my notes.json").touch()
    Path("folder").mkdir()
    assert [found.text for found in Completions().get_completions(Document(typed), None)] == added


@pytest.mark.parametrize("answer", ["y", "", None], ids=["agreed", "declined", "piped"])
def test_save_replaces_another_chat_only_when_told_to(hybrid, monkeypatch, answer):
    assert hybrid("chat", "demo", stdin="Hello\n/save a\n/undo\nThanks\n/save a").code == 0
    lines, typed = ["/load a", "/clear", "Hi", "/save a"], answer is not None
    monkeypatch.setattr("hybrid.cli.editor.typed_messages", lambda: lines)
    result = hybrid("chat", "demo", typed=typed, stdin=answer if typed else "\n".join(lines))
    assert "a holds another chat" in result.err and result.code == (0 if typed else 1)
    assert conversation.load("a").turns[0]["content"] == ("Hi" if answer else "Thanks")


def test_no_save_writes_nothing(hybrid):
    for verb in ("chat", "run"):
        assert hybrid(verb, "demo", "--no-save", "-n", 1, stdin=" ".join(map(str, range(300)))).code == 0
    assert not [path for path in Path("home").rglob("*") if path.is_file()]
    assert hybrid("chat", "demo", "--no-save", "--cache-disk", "1G").code == 2


def test_history_comes_from_the_saved_chats_and_goes_with_them(hybrid):
    Path("home").mkdir()
    Path("home/history").write_text("+A secret of a deleted chat\n")
    hybrid("chat", "demo", stdin="Hello\nThanks\n/clear\nA secret")
    assert [*SavedMessages().load_history_strings()] == ["A secret", "Thanks", "Hello"]
    saved.paths()[0].unlink()
    assert [*SavedMessages().load_history_strings()] == ["Thanks", "Hello"]
    assert not [path for path in Path("home").rglob("*") if path.is_file() and b"secret" in path.read_bytes()]


@pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's folders")
@pytest.mark.parametrize("blocked", [False, True])
def test_chats_move_whole_from_the_cache_folder_to_the_data_folder(hybrid, monkeypatch, tmp_path, blocked):
    old, new = tmp_path / "cache/hybrid/chats", tmp_path / "data/hybrid/chats"
    monkeypatch.setenv("HYBRID_HOME", str(old.parent))
    hybrid("chat", "demo", stdin="Hello\n/clear\nThanks")
    (old / "torn.json").write_text("{")
    before = {path.read_bytes(): path.stat().st_mtime_ns for path in old.iterdir()}
    monkeypatch.delenv("HYBRID_HOME")
    for kind in ("cache", "data"):
        monkeypatch.setenv(f"XDG_{kind.upper()}_HOME", str(tmp_path / kind))
    (new.parent if blocked else new).mkdir(parents=True)
    (new if blocked else new / "torn.json").write_text("[")
    listed = hybrid("chat", "--resume")
    assert [line.split("  ")[-1] for line in listed.out.splitlines()] == ["Hello", "Thanks"]
    after = {path.read_bytes(): path.stat().st_mtime_ns for path in (old if blocked else new).iterdir()}
    assert before.items() <= after.items() and old.exists() == blocked == (b"[" not in after)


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
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, '"content"'),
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
def test_ctrl_c_stops_the_reply_and_not_the_chat(hybrid, asked, monkeypatch, ctrl_c_at, stop_at, kept):
    ctrl_c_at(stop_at)
    monkeypatch.setattr("hybrid.cli.editor.typed_messages", lambda *_, **__: ["Tell me a story.", "Hello"])
    result = hybrid("chat", "demo", "--draft", "off", typed=True)
    assert result.code == 0 and "stopped" in result.err and result.out.endswith(GREETING + "\n")
    assert len(contents(asked[1])) == kept + 1 and "ended" not in result.out


def test_run_without_a_prompt_is_a_chat_with_pasting_history_and_dimmed_reasoning(tmp_path):
    pty = pytest.importorskip("pty", reason="Windows has no pty")
    ours, theirs = pty.openpty()
    env = os.environ | {
        "HYBRID_HOME": str(tmp_path),
        "TERM": "xterm",
        "PROMPT_TOOLKIT_NO_CPR": "1",
        "NO_COLOR": "",
    }
    command = [sys.executable, "-m", "hybrid", "run", "demo", "--threads", "1", "--no-gpu"]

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
            shown = pyte.Screen(80, 24)  # how often a line is redrawn depends on the machine's speed
            pyte.Stream(shown).feed(pasted)
            assert re.search(r"You said: one cat\s+two dogs", "\n".join(shown.display))
            assert "\x1b[2mI" in pasted
            assert "You said: a red hen" in until_prompt('"""Repeat: a red hen\r"""\r', "tok/s")
            assert "Saved 4 messages" in until_prompt(f"/save {tmp_path}/chat.json\r", "Saved")
            assert "You said: one cat" in until_prompt("\x1b[A" * 4 + "\r", "tok/s")
            os.write(ours, b"\x04")
            assert process.wait(120) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_a_chat_from_the_page_keeps_its_files_and_its_omitted_turns(hybrid, asked):
    file = {"type": "file", "file": {"filename": "a.txt", "file_data": "data:text/plain;base64,SGk="}}
    turns = [{"role": role, "content": "old", "omitted": True} for role in ("user", "assistant")]
    turns += [{"role": "user", "content": [file]}, {"role": "assistant", "content": "Yes", "model": "m"}]
    Path("a").write_text(json.dumps({"format": "hybrid-chat", "version": 1, "messages": turns}))
    assert hybrid("chat", "demo", "-n", 1, stdin="/load a\nHello\n/save a").code == 0
    assert contents(asked[0]) == [[file], "Yes", "Hello"] and conversation.load("a").messages[:4] == turns


def test_set_changes_the_next_replies_and_a_bad_value_changes_nothing(hybrid, asked):
    lines = ["/set temperature 0.5", "/set parameter num_predict 2", "/set nothink", "/set system Be kind."]
    lines += [
        "/set top_p 7",
        "/set colour red",
        "/set num_ctx 300",
        "Hi",
        "/set max-tokens default",
        "/set",
        "Hi",
    ]
    result = hybrid("chat", "demo", stdin="\n".join(lines))
    first, second = asked
    assert (
        result.err.count("hybrid: error:") == 2
        and "Options: temperature 0.5, context-length 300." in result.err
    )
    assert (first.sampling.temperature, first.max_tokens, first.prompt.in_reasoning) == (0.5, 2, False)
    assert contents(first) == ["Be kind.", "Hi"] and second.max_tokens == 300 - len(second.prompt.tokens)


def test_model_goes_on_with_another_model_or_else_keeps_the_first(hybrid, asked, tmp_path, monkeypatch):
    other = scripted.build(tmp_path / "other.gguf", {"": "Scripted."})
    result = hybrid("chat", "demo", stdin=f"/model absent.gguf\nHello\n/model {other}\nHi\n/model")
    assert (result.code, result.out) == (3, f"{GREETING}\nScripted.\n") and "The model is other" in result.err
    assert contents(asked[1]) == ["Hello", GREETING, "Hi"]
    assert hybrid("chat", "--continue", stdin="Hi").out == "Scripted.\n"
    result = hybrid("chat", "demo", "--draft", "mtp", stdin=f"/model {other}\nHello")  # which has no MTP head
    assert result.code and result.out == GREETING + "\n"
