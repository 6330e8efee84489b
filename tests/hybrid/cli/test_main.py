import json
import os
import socket
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from hybrid.cli import flags, terminal
from hybrid.cli.parser import VERBS, parse
from hybrid.serve.options import ServeOptions
from hybrid.settings import Settings
from hybrid.version import __version__
from tests.support.systems import needs_posix

COMMAND = [sys.executable, "-m", "hybrid"]


@pytest.mark.parametrize(
    ("argv", "code", "cause"),
    [
        ("", 2, "a command must come first"),
        ("chta demo", 2, "try chat"),
        ("cache", 2, "cache info or cache clear"),
        ("version", 2, "try --version"),
        ("run", 2, "MODEL"),
        ("run demo two words", 2, "in quotes"),
        ("run demo", 2, "no prompt"),
        ("run demo a -p b", 2, "once"),
        ("run demo a --bogus", 2, "--bogus"),
        ("run demo a --thinking maybe", 2, "neither on nor off"),
        ("run demo a --cache-ram lots", 2, "not a size"),
        ("run demo a --raw --system b", 2, "--system"),
        ("run demo a --gpu --backend cpu", 2, "contradicts"),
        ("serve demo --port 70000", 2, "--port"),
        ("bench demo --depth -1", 2, "at least 0"),
        ("run absent.gguf a", 3, "absent.gguf"),
        ("run demo -i absent.txt", 3, "absent.txt"),
        ("run demo -i ~nobody-at-all/a.txt", 3, "a.txt"),
        ("rm ~nobody-at-all/a.gguf", 3, "a.gguf"),
        ("run qwen3.5:7b a", 3, "qwen3.5:4b"),
        ("run page.html a", 4, "page.html"),
        ("run demo a --json-schema .", 4, "directory"),
        ("run demo a --json-schema page.html", 4, "not JSON"),
        ("run absent.gguf a --top-p 2", 5, "top_p"),
        ("run demo a --context-length 4", 5, "context length of 4"),
        ("pull qwen3.5:4b --offline", 10, "--offline"),
    ],
)
def test_a_failure_is_one_line_and_its_code(hybrid, argv, code, cause):
    Path("page.html").write_text("<!DOCTYPE html>")
    result = hybrid(*argv.split())
    (line,) = result.err.splitlines()
    assert (result.code, result.out) == (code, "") and cause in line


def test_an_unforeseen_failure_is_one_line_too(hybrid, monkeypatch):
    monkeypatch.setattr("hybrid.hub.local_models", lambda: {}["two\nlines"])
    result = hybrid("list")
    assert result.code == 1 and len(result.err.splitlines()) == 1 and "KeyError" in result.err


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        done = subprocess.run([*COMMAND, "serve", "run", "demo", "-p", port], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and port in line


def test_a_closed_pipe_ends_the_run_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "run", "demo", "Hello", "--thinking", "off", "--threads", "1", "--no-gpu"]
    with open(writer) as closed:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("verb", ["", *VERBS])
def test_each_verb_has_help_that_the_manual_covers(verb, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse([*verb.split(), "--help"])
    manual = (Path(__file__).parents[3] / "docs" / "cli.md").read_text("utf-8")
    named = {
        word.strip("[],`.") for word in capsys.readouterr().out.split() if word.startswith(("--", "[--"))
    }
    assert f"hybrid {verb}" in manual and [flag for flag in named if flag not in manual] == []


def test_help_takes_a_verb(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse(["help", "serve", "plan"])
    assert "usage: hybrid serve plan" in capsys.readouterr().out


def test_a_plan_counts_a_draft_model_and_says_when_it_has_no_gpu(hybrid):
    alone, both = (hybrid("serve", "plan", "demo", "--json", f"--draft={draft}") for draft in ("off", "demo"))
    assert all(json.loads(both.out)[key] == 2 * json.loads(alone.out)[key] for key in ("weights", "kv"))
    assert not alone.err and "GPU" in hybrid("serve", "plan", "demo", "--gpu").err


def test_a_plan_counts_the_draft_heads_kv_only_if_the_head_drafts(hybrid):
    def kv(*flags):
        return json.loads(hybrid("serve", "plan", "demo", "--json", *flags).out)["kv"]

    assert kv() > kv("--draft", "off") == kv("--draft-max", "0")


@pytest.mark.parametrize("verb", ["run", "chat"])
def test_a_verb_that_makes_one_request_at_a_time_refuses_parallel(hybrid, verb):
    refusal = hybrid(verb, "demo", "--parallel=2")
    assert refusal.code == 2 and "--parallel" in refusal.err
    assert json.loads(hybrid("serve", "plan", "demo", "--json", "--parallel=2").out)["sequences"] == 2


@needs_posix("FIFOs")
def test_convert_destroys_no_pipe_and_no_link(hybrid, dense_model):
    folder = dense_model.folder
    os.mkfifo("pipe")
    assert hybrid("convert", folder, "pipe").code == 2 and Path("pipe").is_fifo()
    Path("link.gguf").symlink_to("real.gguf")
    assert hybrid("convert", folder, "link.gguf").code == 0
    assert Path("link.gguf").is_symlink() and Path("real.gguf").read_bytes().startswith(b"GGUF")


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse(["--version"])
    assert capsys.readouterr().out == f"hybrid {__version__}\n"


def test_every_setting_and_server_option_has_a_flag():
    _, args = parse(["serve", "demo"])
    assert {field.name for kind in (Settings, ServeOptions) for field in fields(kind)} - {
        "owner_key"
    } <= vars(args).keys()
    assert flags.settings_of(args) == Settings()
    assert ServeOptions(**flags.given(args, ServeOptions)) == ServeOptions()


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("100", 100), ("2k", 2048), ("1.5GiB", 3 << 29), ("64 MB", 64_000_000)]
)
def test_sizes(text, size):
    assert flags.size(text) == size


def test_text_cannot_drive_a_terminal_but_reaches_a_file_exactly(tmp_path):
    pty = pytest.importorskip("pty", reason="Windows has no pty")
    text = "[bold]\x1b]0;title\x07\x9b2J\rover\b\t日本"
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "w", encoding="utf-8") as tty:
        terminal.write(tty, text)
        assert screen.read(4096).decode() == "[bold]␛]0;title␇�2Jover␈\t日本"
    with (tmp_path / "out").open("w", encoding="utf-8") as file:
        terminal.write(file, text, dim=True)
    assert (tmp_path / "out").read_bytes() == text.encode()


def test_the_verbs_that_describe_a_model_agree(hybrid):
    (demo,) = (model for model in json.loads(hybrid("list", "--json").out) if model["name"] == "demo")
    assert hybrid("pull", "demo").out == demo["path"] + "\n"
    assert "demo" in hybrid("list").out
    assert json.loads(hybrid("inspect", "demo", "--json").out)["architecture"] == "qwen35"
    assert "token_embd" in hybrid("inspect", "demo", "--tensors").out
    small, large = (
        json.loads(hybrid("serve", "plan", "demo", "--json", "--context-length", n).out) for n in (1024, 4096)
    )
    assert large["kv"] == 4 * small["kv"]
    assert hybrid("rm", "demo").code != 0 and Path(demo["path"]).exists()


def test_a_converted_safetensors_model_scores_a_text(hybrid, dense_model):
    assert hybrid("convert", dense_model.folder, "out.gguf", "--type", "Q8_0").code == 0
    assert "Q8_0" in hybrid("inspect", "out.gguf").out
    result = json.loads(
        hybrid("perplexity", "out.gguf", "-", "--json", "--window", 4, stdin="some text, a b c").out
    )
    assert result["window"] == 4 and result["perplexity"] > 1


def test_the_disk_cache_is_shown_and_cleared(hybrid):
    hybrid("run", "demo", " ".join(map(str, range(300))), "-n", 1)
    assert json.loads(hybrid("cache", "info", "--json").out)["bytes"] > 0
    assert hybrid("cache", "clear").code == 0
    assert json.loads(hybrid("cache", "info", "--json").out)["bytes"] == 0
    assert "checkpoints  0" in hybrid("cache", "info").out


def test_a_pipe_gets_utf_8_in_any_locale():
    command = [*COMMAND, "run", "demo", "Tell me a story.", "--threads", "1", "--no-gpu"]
    env = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=env)
    assert "🦙 lived above a café" in done.stdout.decode()


def test_bench_takes_its_sizes_from_the_flags(hybrid, monkeypatch):
    from hybrid.measure import speed

    calls, measure = [], speed.measure
    monkeypatch.setattr(speed, "measure", lambda *args: calls.append(args[2:]) or measure(*args))
    result = hybrid(
        "bench", "demo", "--prompt-tokens", 8, "--decode-tokens", 2, "--depth", 4, "--profile", "--json"
    )
    assert calls == [(8, 2, 4, True)] and "decode" in speed.report(json.loads(result.out)).lower()
