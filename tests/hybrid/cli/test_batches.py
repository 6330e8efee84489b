"""`run` over many lines and files, the spellings of flags, and an Ollama model's defaults."""

import json
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from hybrid import hub
from hybrid.cli.in_order import answer_in_order
from hybrid.cli.parser import parse
from hybrid.cli.results import ResultFile
from hybrid.session import Session
from tests.hybrid.hub.test_ollama import Store
from tests.support.servers import PATIENCE, until

GIF = b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"


@pytest.mark.parametrize("slots", [1, 3])
def test_each_line_is_answered_as_it_would_be_alone_and_a_failure_stops_nothing(hybrid, slots):
    flags = ["--temperature", 0, "-n", 8, "--context-length", 128]
    lines = "Hello\n\n" + "x " * 400 + "\r\nBye"
    result = hybrid("run", "demo", "Why?", "--each-line", "--parallel", slots, *flags, stdin=lines)
    first, long, last = map(json.loads, result.out.splitlines())
    assert result.code == 5 and "context length" in long["error"]
    assert [(each["line"], each["input"]) for each in (first, last)] == [(1, "Hello"), (4, "Bye")]
    assert last["tokens"] == json.loads(hybrid("run", "demo", "Why?\n\nBye", "--json", *flags).out)["tokens"]


@pytest.mark.parametrize("slots", [1, 3])
def test_a_long_prompt_is_prefilled_once_for_all_lines(hybrid, slots):
    prompt = " ".join(map(str, range(200)))
    result = hybrid("run", "demo", prompt, "--each-line", "--parallel", slots, "-n", 1, stdin="a\nb\nc\nd")
    records = [*map(json.loads, result.out.splitlines())]
    assert (
        sum(each["prompt_tokens"] - each["cached_tokens"] for each in records)
        < records[0]["prompt_tokens"] + 200
    )
    assert records[0]["prompt_tokens"] > 400


def test_lines_use_every_slot_and_those_before_a_missing_file_are_answered(hybrid, monkeypatch):
    together, events = threading.Barrier(3, timeout=PATIENCE), Session.events
    monkeypatch.setattr(Session, "events", lambda *arguments: (together.wait(), events(*arguments))[1])
    Path("lines").write_text("\n".join("abcdef"))
    result = hybrid("run", "demo", "--each-line", "--parallel", 3, "-n", 4, "-i", "lines", "-i", "missing")
    assert [json.loads(line)["input"] for line in result.out.splitlines()] == [*"abcdef"]
    assert result.code and "there is no file missing" in result.err


def test_an_answer_is_shown_before_the_next_line_comes_and_ctrl_c_cancels_the_rest():
    shown, cancelled = [], []

    def lines():
        yield "quick"
        until(lambda: shown)
        yield "endless"
        raise KeyboardInterrupt

    def answer(line, cancel):
        if line == "endless":
            cancelled.append(cancel.wait(PATIENCE))
        return line

    with pytest.raises(KeyboardInterrupt):
        answer_in_order(lines(), answer, shown.append, 2)
    assert shown[0] == "quick" and cancelled == [True]


def test_a_constrained_answer_that_is_cut_off_always_fails(hybrid):
    Path("schema.json").write_text(json.dumps({"const": {"mood": "very long indeed"}}))
    command = ["run", "demo", "Hello", "--json-schema", "schema.json", "-n", 2, "--thinking", "false"]
    cut, reported = hybrid(*command), hybrid(*command, "--json")
    assert cut.code == 5 and "--max-tokens" in cut.err.splitlines()[-1]
    assert reported.code == 5 and json.loads(reported.out)["finish_reason"] == "length"
    batch = hybrid(*command, "--each-line", stdin="a")
    assert batch.code == 5 and json.loads(batch.out).keys() == {"line", "input", "error"}


def test_a_folders_text_files_come_with_their_names(hybrid, asked):
    files = {"b.txt": b"two\r\n", "a/c.md": b"one", ".git/x": b"hidden", "d.bin": b"\0", "e": GIF}
    for name, data in files.items():
        Path("docs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("docs", name).write_bytes(data)
    result = hybrid("run", "demo", "-i", "docs", "Why?", "-n", 1)
    assert (
        asked[0].request.messages[0]["content"] == "File: docs/a/c.md\none\n\nFile: docs/b.txt\ntwo\n\nWhy?"
    )
    assert "d.bin is not" in result.err and "docs/e is an image" in result.err
    Path("empty").mkdir()
    assert hybrid("run", "demo", "-i", "empty", "Why?").code == 4


def test_flags_take_the_spellings_that_people_try(hybrid):
    _, args = parse(["run", "demo", "--context-length", "32k", "--thinking", "False"])
    assert (args.context_length, args.thinking) == (32768, False)
    for typed, meant in [
        ("--temprature=1", "--temperature"),
        ("--temp", "--temperature"),
        ("--top_k", "--top-k"),
    ]:
        assert f"try {meant}" in hybrid("run", "demo", "Hello", typed).err


@pytest.mark.parametrize("verb", ["run", "chat"])
def test_an_ollama_models_defaults_apply_below_the_flags(hybrid, asked, tmp_path, monkeypatch, verb):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    store, params = Store(tmp_path), {"top_k": 3, "temperature": 0.25, "num_predict": 2}
    examples = [{"role": "user", "content": "Ping"}, {"role": "assistant", "content": "Pong"}]
    store.tag(
        store.manifest(model=hub.DEMO.read_bytes(), system=b"Be brief.", params=params, messages=examples)
    )
    assert hybrid(verb, "ollama://m", "--top-k", 7, stdin="Hello").code == 0
    assert (asked[0].sampling.top_k, asked[0].sampling.temperature, asked[0].max_tokens) == (7, 0.25, 2)
    assert asked[0].request.messages[0] == {"role": "system", "content": "Be brief."}
    assert list(asked[0].request.examples) == examples


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("words", "offered"), [("ch", "chat"), ("run demo --temp", "--temperature"), ("pull dem", "demo")]
)
def test_bash_completes_verbs_flags_and_models(hybrid, words, offered):
    press_tab = f"COMP_WORDS=(hybrid {words}); COMP_CWORD={len(words.split())}; _shtab_hybrid"
    script = f'{hybrid("completion", "bash").out}\n{press_tab}; echo "${{COMPREPLY[@]}}"'
    assert offered in subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout.split()


def test_json_lines_carry_ids_documents_messages_and_options(hybrid, asked):
    lines = [
        {"id": "a", "prompt": "one\ntwo", "max_tokens": 2, "top_k": 3, "system": "Be kind."},
        {"id": 0, "messages": [{"role": "user", "content": "Hi"}], "json_schema": {"const": 1}},
        "three\nfour",
        *({"id": 7, "prompt": "a", "colour": 1}, {"prompt": "a", "top_p": 2}, {"messages": [3]}, {}, []),
    ]
    text = "\n".join([*map(json.dumps, lines), "{"])
    result = hybrid("run", "demo", "Why?", "--each-line", "--jsonl", "--thinking", "off", "-n", 9, stdin=text)
    records = [*map(json.loads, result.out.splitlines())]
    assert result.code == 5 and ["error" in each for each in records] == [False] * 3 + [True] * 6
    assert [each.get("id") for each in records[:4]] == ["a", 0, None, 7] and records[1]["text"] == "1"
    assert [[message["content"] for message in each.request.messages] for each in asked] == [
        ["Be kind.", "Why?\n\none\ntwo"],
        ["Why?\n\nHi"],
        ["Why?\n\nthree\nfour"],
    ]
    assert (asked[0].max_tokens, asked[0].sampling.top_k, asked[2].max_tokens) == (2, 3, 9)


def test_a_job_resumes_from_wherever_it_was_killed(hybrid, asked):
    def results():
        return [
            (each["line"], each.get("tokens"))
            for each in map(json.loads, Path("out").read_bytes().splitlines())
        ]

    command, lines = ["run", "demo", "--each-line", "--jsonl", "-n", 2, "-o", "out"], '"a"\n{\n\n"a"\n"b"'
    assert hybrid(*command, stdin=lines).out == ""
    whole, expected = Path("out").read_bytes(), results()
    end = whole.index(b"\n") + 1
    for cut, left in [(3, 3), (end - 1, 3), (end, 2), (len(whole) - 20, 1), (len(whole), 0)]:
        Path("out").write_bytes(whole[:cut])
        asked.clear()
        assert hybrid(*command, stdin=lines).code == 5
        assert (results(), len(asked)) == (expected, left)


def test_a_job_neither_reads_its_own_results_nor_resumes_under_another_template(hybrid):
    Path("notes").mkdir()
    Path("notes/a.txt").write_text("a")
    Path("plain.jinja").write_text("{{ messages[0].content }}")
    command = ["run", "demo", "--each-line", "-n", 1, "-i", "notes", "-o"]
    assert "would be read as input" in hybrid(*command, "notes/out").err
    assert [hybrid(*command, "out", *more).code for more in ([], ["--chat-template", "plain.jinja"])] == [
        0,
        2,
    ]


def test_an_output_file_of_another_job_is_left_alone(hybrid):
    command = ["run", "demo", "--each-line", "-n", 1, "-o"]
    assert hybrid(*command, "out", stdin="a\nb").code == 0
    Path("notes").write_text("precious")
    before = [Path(name).read_bytes() for name in ("out", "notes")]
    for more, lines in [(["out"], "a\nc"), (["out"], "a"), (["out", "Why?"], "a\nb"), (["notes"], "a")]:
        assert hybrid(*command, *more, stdin=lines).code == 2
    with ResultFile("out", ""):
        assert "another job is writing" in hybrid(*command, "out", stdin="a\nb\nc").err
    assert [Path(name).read_bytes() for name in ("out", "notes")] == before
