"""Parses the command line. A verb's code is only named here, and is imported when the verb runs."""

import argparse
import difflib
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from hybrid.cli import flags
from hybrid.cli.agents import AGENTS
from hybrid.cli.flags import as_json, backend, model, offline, parallel, reply, session
from hybrid.errors import UsageError
from hybrid.serve.options import ServeOptions
from hybrid.version import __version__


def run(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("question", nargs="?", metavar="PROMPT", help="follows the text of any file or pipe")
    add("-p", "--prompt", dest="flagged_question", metavar="TEXT", help="the same as PROMPT")
    add("-i", "--input", action="append", metavar="FILE", help="a text, PDF, image or folder; or -")
    add("--each-line", action="store_true", help="answer each line of the input, and print JSON lines")
    add("--jsonl", action="store_true", help="in a batch, each line is a request, as JSON")
    add("-o", "--output", metavar="FILE", help="where a batch writes, and resumes from")
    add("--image", action="append", metavar="FILE", help="an image to ask about; may be repeated")
    add("--raw", action="store_true", help="continue the text as it is, without the chat template")
    add("--json-schema", metavar="FILE", help="make the answer JSON that fits this schema")


def chat(parser: ArgumentParser) -> None:
    model(parser, nargs="?")
    add = partial(parser.add_mutually_exclusive_group().add_argument, dest="resume", action="store_const")
    add("-c", "--continue", const="latest", help="go on with the last chat; MODEL may be left out")
    add("-r", "--resume", const="chosen", help="list the saved chats, and go on with one")


def screen(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--plain", action="store_true", help="show the exact text, without drawing its Markdown")
    flags.json_format(parser)
    add("--local", action="store_true", help="load the model here, even if a running server has it")
    add("--no-save", action="store_true", help="write nothing of the conversation to disk")


def served(parser: ArgumentParser) -> None:
    model(parser, nargs="*")
    add = parser.add_argument_group("models (default: all that `hybrid list` shows)").add_argument
    add("--name", action="append", help="what clients call a MODEL; once for each, in their order")
    add("--idle-unload", type=float, metavar="SECONDS", help="free a model after this long (default: never)")
    add("--default-model", dest="default_models", action="append", metavar="NAME", help="for unknown names")
    add("--lease", help=argparse.SUPPRESS)  # stop once no process holds it; see `registry`
    add("--config", metavar="FILE", help="TOML that sets flags, for all models or for one")


def max_thinking(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-thinking", type=flags.tokens, metavar="N", help="a cap on reasoning that no request can lift")


def launch(parser: ArgumentParser) -> None:
    parser.add_argument("agent", choices=AGENTS)
    model(parser, nargs="?")
    parser.epilog = "Arguments after -- go to the agent. The flags are for the server, if one is started."


def ps(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", help="a server's address (default: your running servers)")
    add("-p", "--port", type=int, help=f"its port (default: {ServeOptions.port})")
    add("--api-key", metavar="KEY", help="its key; or set HYBRID_API_KEY")


def serve(parser: ArgumentParser) -> None:
    def add(*names: str, help: str, **more: object) -> None:
        default = getattr(ServeOptions, names[-1][2:].replace("-", "_"), None)
        shown = f" (default: {default})" if default else ""
        group.add_argument(*names, help=help + shown, **more)  # type: ignore[arg-type]

    group = parser.add_argument_group("server")
    add("--host", help="the address to listen on")
    add("-p", "--port", type=int, help="0 takes any free port")
    add("--api-key", metavar="KEY", help="require this key; or set HYBRID_API_KEY")
    add("--cors-origin", dest="cors_origins", action="append", metavar="URL", help="let this web page call")
    add("--max-queue", type=int, metavar="N", help="requests that may wait")
    add("--max-queue-bytes", type=flags.size, metavar="SIZE", help="that waiting requests may hold")
    add("--max-body", type=flags.size, metavar="SIZE", help="the largest request")
    add("--drain-timeout", type=float, metavar="SECONDS", help="for requests to finish after SIGTERM")
    add("--stall-timeout", type=float, metavar="SECONDS", help="without progress before liveness fails")
    add("--receive-timeout", type=float, metavar="SECONDS", help="that a client may pause in its request")
    add("--send-timeout", type=float, metavar="SECONDS", help="that a client may leave its stream unread")
    add("--keep-alive", type=float, metavar="SECONDS", help="of silence before a stream's keep-alive")
    add("--log-format", choices=("text", "json"), help="the form of log lines")
    add("--audit-log", type=Path, metavar="FILE", help="append a line for each request")
    add("--audit-prompts", action="store_true", help="put prompts in the audit log")


def pull(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="even if it is too large for this machine")


def listing(parser: ArgumentParser) -> None:
    parser.add_argument("--available", action="store_true", help="list the aliases instead, and which fit")


def inspect(parser: ArgumentParser) -> None:
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    parser.add_argument("--mmproj", metavar="FILE", help="describe this vision encoder with the model")
    flags.base(parser)


def convert(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="a folder of safetensors, or hf://org/repo")
    add("out", metavar="OUT", type=Path, help="the GGUF file to write")
    types = ("f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0")
    add("--type", type=str.lower, choices=types, help="default: as stored")
    flags.base(parser)


def perplexity(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="the text to score; - is standard input")
    add("--against", metavar="MODEL", help="also give the KL divergence from this model")
    flags.base(parser)
    add("--window", "--context-length", type=flags.tokens, default=512, metavar="N", help="in tokens (512)")


def bench(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt-tokens", type=flags.at_least(1), default=512, metavar="N", help="tokens to prefill (512)")
    add("--decode-tokens", type=flags.at_least(1), default=64, metavar="N", help="tokens to decode (64)")
    add("--depth", type=flags.at_least(0), default=0, metavar="N", help="tokens already in the context (0)")
    add("--profile", action="store_true", help="split the time by operation")


def doctor(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=flags.at_least(0), default=0, metavar="N", help="the GPU to check (0)"
    )
    parser.add_argument("--threads", type=flags.at_least(1), metavar="N", help="default: the physical cores")


def completion(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))


class Verb(NamedTuple):
    code: str  # module.function, in this package
    summary: str
    flags: Sequence[Callable[[ArgumentParser], None]] = ()


VERBS = {
    "run": Verb(
        "run.run", "answer one prompt", (model, run, screen, as_json, offline, parallel, reply, session)
    ),
    "chat": Verb("chat.chat", "hold a conversation", (chat, screen, offline, reply, session)),
    "launch": Verb(
        "launch.launch", "run a coding agent on a model", (launch, max_thinking, offline, parallel, session)
    ),
    "serve": Verb(
        "server.serve",
        "serve the APIs and the chat page; also `serve run`",
        (served, max_thinking, offline, parallel, serve, reply, session),
    ),
    "serve plan": Verb(
        "models.plan", "show the memory that a model needs", (model, as_json, offline, parallel, session)
    ),
    "ps": Verb("ps.ps", "list the models that a running server has loaded", (ps, as_json)),
    "stop": Verb("ps.stop", "unload a model from a running server", (model, ps)),
    "pull": Verb(
        "models.pull", "download a model, and print its path", (model, pull, offline, flags.no_images)
    ),
    "list": Verb("models.list_models", "list the models on this machine", (listing, as_json)),
    "rm": Verb("models.remove", "delete a downloaded model", (model,)),
    "inspect": Verb("models.inspect", "describe a model from its header", (model, inspect, as_json, offline)),
    "convert": Verb(
        "models.convert", "write a safetensors model as GGUF", (convert, offline, flags.no_images)
    ),
    "perplexity": Verb("measure.perplexity", "score a text", (model, perplexity, as_json, offline, backend)),
    "bench": Verb(
        "measure.bench", "measure speed on this machine", (model, bench, as_json, offline, backend)
    ),
    "doctor": Verb("doctor.doctor", "say what this machine offers, and check its GPU", (doctor, as_json)),
    "cache info": Verb("cache.info", "show what the disk cache holds", (as_json,)),
    "cache clear": Verb("cache.clear", "empty the disk cache"),
    "completion": Verb("completion.completion", "print a shell's completion script", (completion,)),
}
SYNONYMS = {"serve run": "serve"}
OTHER_NAMES = {  # in llama.cpp, Ollama and vLLM
    **dict.fromkeys(["--ctx-size", "--num-ctx", "--max-model-len"], "--context-length"),
    **dict.fromkeys(["--n-predict", "--num-predict"], "--max-tokens"),
    **dict.fromkeys(["--ngl", "--n-gpu-layers"], "--gpu-layers"),
}


class VerbParser(ArgumentParser):
    def __init__(self, prog: str, usage: str | None, description: str, epilog: str | None = None) -> None:
        raw = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, usage, description, epilog, formatter_class=raw, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def parser_of(name: str) -> VerbParser:
    verb = VERBS[SYNONYMS.get(name, name)]
    parser = VerbParser(f"hybrid {name}", None, verb.summary[0].upper() + verb.summary[1:] + ".")
    for declare in verb.flags:
        declare(parser)
    return parser


def parse(argv: Sequence[str]) -> tuple[str, Namespace]:
    """Returns the name of the verb's function, and its arguments. `--help` and `--version` exit here."""
    if argv and argv[0] == "help":
        argv = [*argv[1:], "--help"]
    for words in (2, 1):
        name = " ".join(argv[:words])
        if verb := VERBS.get(SYNONYMS.get(name, name)):
            return verb.code, arguments_of(name, [*argv[words:]])
    raise UsageError(f"{without_verb(argv)} (see `hybrid --help`)")


def arguments_of(name: str, words: list[str]) -> Namespace:
    parser, launching = parser_of(name), name == "launch"
    end = words.index("--") if launching and "--" in words else len(words)
    args, extra = parser.parse_known_intermixed_args(words[:end])
    if launching:  # which passes its flags to the server, and the rest to the agent
        args.words, args.passed_on = words[:end], words[end + 1 :]
    if extra:
        unquoted = name == "run" and not extra[0].startswith("-")
        hint = "; put the prompt in quotes" if unquoted else suggestion(parser, extra[0])
        hint = "; the agent's own arguments go after --" if launching else hint
        parser.error(f"unexpected {' '.join(extra)!r}{hint}")
    return args


def suggestion(parser: ArgumentParser, word: str) -> str:
    """Words a hint for a flag that is mistyped or cut short, or has another program's name."""
    typed = "--" + word.partition("=")[0].lstrip("-").replace("_", "-")
    known = [flag for action in parser._actions for flag in action.option_strings if flag.startswith("--")]
    near = [flag for flag in known if flag.startswith(typed) or flag == OTHER_NAMES.get(typed)]
    near = near or difflib.get_close_matches(typed, known, 1, 0.7)
    return f"; try {' or '.join(near[:3])}" if near and word.startswith("-") else ""


def without_verb(argv: Sequence[str]) -> str:
    """Answers `--help` and `--version`, or else says what is wrong."""
    listing = "".join(f"\n  {name:<13}{verb.summary}" for name, verb in VERBS.items())
    parser = VerbParser(
        "hybrid",
        "hybrid COMMAND [options]",
        f"Runs Qwen3.5 hybrid models from GGUF.\n\ncommands:{listing}",
        "Try `hybrid run demo Hello`, then `hybrid chat qwen3.5:4b`. Each command has its own --help.",
    )
    parser.add_argument("-V", "--version", action="version", version=f"hybrid {__version__}")
    parser.parse_known_args(argv)
    if not argv or argv[0].startswith("-"):
        return "a command must come first, as in `hybrid run demo Hello`"
    longer = [name for name in VERBS if name.startswith(argv[0] + " ")]
    near = longer or difflib.get_close_matches(argv[0], [*VERBS, "--version"])
    return f"{argv[0]!r} is not a command" + (f"; try {' or '.join(near)}" if near else "")
