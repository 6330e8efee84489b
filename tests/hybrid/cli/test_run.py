import json
import signal
from pathlib import Path

import pytest

from hybrid.cli import screen
from hybrid.events import Text
from hybrid.request import Sampling
from tests.hybrid.text.test_attachments import pdf

GREETING = "Hello! How can I help you today?"


def test_the_answer_alone_goes_to_stdout(hybrid):
    result = hybrid("run", "demo", "Hello")
    assert (result.code, result.out) == (0, GREETING + "\n")
    reasoning, timing = result.err.splitlines()
    assert reasoning == "The user greets me, so I will greet them back."
    assert "tok/s" in timing


def test_json_describes_the_run(hybrid, asked):
    result = hybrid("run", "demo", "--thinking", "off", "Hello", "--json", "-n", 3, "--backend", "numpy")
    run = json.loads(result.out)
    assert run["text"] and GREETING.startswith(run["text"]) and run["reasoning"] == ""
    assert (run["model"], run["finish_reason"], run["used_gpu"]) == ("demo", "length", False)
    assert run["tokens_generated"] == len(run["tokens"]) == 3
    assert run["prompt_tokens"] == len(asked[0].prompt.tokens)
    assert run["tok_per_sec"] > 0 and run["inference_time_ms"] > 0
    assert run["backend"] == {"requested": "numpy", "ran": "numpy", "fell_back": False}


@pytest.mark.parametrize(
    ("argv", "stdin", "prompt"),
    [
        (["-p", "why?"], "", "why?"),
        ([], "piped\n", "piped"),
        (["-i", "notes.txt"], "", "notes"),
        (["why?", "-i", "notes.txt"], "piped\n", "notes\n\npiped\n\nwhy?"),
        (["-i", "-", "-i", "notes.txt"], "piped", "piped\n\nnotes"),
        (["--", "--json"], "", "--json"),
        (["-", "-i", "notes.txt"], "piped", "notes\n\npiped"),
    ],
)
def test_files_and_pipes_come_before_the_question(hybrid, asked, argv, stdin, prompt):
    Path("notes.txt").write_text("notes\n")
    assert hybrid("run", "demo", "-n", 1, *argv, stdin=stdin).code == 0
    assert asked[0].request.messages == [{"role": "user", "content": prompt}]


def test_without_the_c_kernels_the_run_says_that_it_fell_back(hybrid, monkeypatch):
    def unbuilt():
        raise OSError("the C kernels were not built")

    monkeypatch.setattr("hybrid.kernels.cpu.abi.load_library", unbuilt)
    slow = hybrid("run", "demo", "Hello", "-n", 1, "--json", "--no-gpu")
    assert "slow path" in slow.err and json.loads(slow.out)["fallback_reason"]
    assert json.loads(slow.out)["backend"] == {"requested": "auto", "ran": "numpy", "fell_back": True}
    chosen = hybrid("run", "demo", "Hello", "-n", 1, "--json", "--backend", "numpy")
    assert not json.loads(chosen.out)["backend"]["fell_back"]


def test_a_raw_prompt_is_read_as_it_is(hybrid, asked):
    hybrid("run", "demo", "--raw", "-n", 1, stdin="<|im_start|> text\n")
    assert (asked[0].request.prompt, asked[0].request.messages) == ("<|im_start|> text\n", None)


def test_every_sampling_flag_reaches_the_request(hybrid, asked):
    values = {"temperature": 0.0, "top_k": 0, "top_p": 0.5, "min_p": 0.1, "seed": 0, "repeat_penalty": 1.1}
    values |= {"repeat_last_n": -1, "presence_penalty": -0.5, "frequency_penalty": 0.25}
    argv = [word for name, value in values.items() for word in ("--" + name.replace("_", "-"), value)]
    hybrid("run", "demo", "Hello", *argv, "--stop", "a", "--stop", "b", "--thinking-budget", 0)
    request = asked[0].request
    assert (request.sampling, request.stop, request.thinking_budget) == (Sampling(**values), ["a", "b"], 0)


def test_a_schema_binds_the_answer(hybrid):
    Path("schema.json").write_text(json.dumps({"enum": [{"mood": "café"}]}), "utf-16")
    result = hybrid("run", "demo", "Hello", "--json-schema", "schema.json")
    assert json.loads(result.out) == {"mood": "café"}


def test_a_template_file_replaces_the_models(hybrid, asked):
    Path("template.jinja").write_bytes(b"\xef\xbb\xbfQ:\r\n{{ messages[0].content }}")
    hybrid("run", "demo", "Hello", "-n", 1, "--chat-template", "template.jinja")
    hybrid("run", "demo", "Q:\nHello", "-n", 1, "--raw")
    assert asked[0].prompt.tokens == asked[1].prompt.tokens


def test_a_long_file_shows_progress_and_is_read_once(hybrid):
    Path("long.txt").write_text("".join(f"{i} " for i in range(screen.LONG_PROMPT // 3)))
    first, second = (hybrid("run", "demo", "-i", "long.txt", q, "--json", "-n", 1) for q in ("Why?", "How?"))
    assert "reading the prompt" in first.err
    again = json.loads(second.out)
    assert again["prompt_tokens"] - again["cached_tokens"] < 80


def test_ctrl_c_ends_the_reply_with_what_was_written(hybrid, ctrl_c_at):
    ctrl_c_at(Text)
    result = hybrid("run", "demo", "Tell me a story.", "--json")
    run = json.loads(result.out)
    assert (result.code, run["finish_reason"]) == (130, "cancelled")
    assert run["text"].startswith("O") and "ended" not in run["text"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("verb", ["run", "chat"])
def test_format_takes_ollamas_json_or_a_schema(hybrid, asked, verb):
    schema = '{"const": {"a": 1}}'
    assert json.loads(hybrid(verb, "demo", "--format", schema, stdin="Hello").out) == {"a": 1}
    cut = hybrid(verb, "demo", "--format", "json", "--thinking", "off", "-n", 1, stdin="Hello")
    assert (
        cut.code == 5 and cut.out.startswith("{") and asked[1].request.constraint.value == {"type": "object"}
    )
    assert hybrid(verb, "demo", "--format", "yaml").code == 2


def test_a_pdf_gives_its_text_and_a_scan_is_refused_by_name(hybrid, asked):
    Path("a.pdf").write_bytes(pdf("The first page", "The second"))
    Path("scan.pdf").write_bytes(pdf(""))
    hybrid("run", "demo", "-i", "a.pdf", "Why?", "-n", 1)
    assert asked[0].request.messages[0]["content"] == "The first page\n\nThe second\n\nWhy?"
    scan = hybrid("run", "demo", "-i", "scan.pdf")
    assert scan.code == 4 and "scan.pdf is a PDF with no text" in scan.err
