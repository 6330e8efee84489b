"""Declares the flags that verbs share. Each is named after the field that it sets when it is given."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from hybrid.cli.files import read_json, read_text
from hybrid.errors import UsageError
from hybrid.request import EFFORTS, Constraint, Request, Sampling
from hybrid.settings import BACKENDS, IMAGE_TOKENS, KV_TYPES, POOLINGS, TOOL_FORMATS, Settings
from hybrid.validate import check_request, check_settings

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


def size(text: str) -> int:
    """Parses a size in bytes. As in coreutils, K and KiB are 1024 bytes, and KB is 1000."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d*)?|\.\d+) ?(?:([kmgt])(b|ib?)?|b)?", text.strip().lower())
    if not found:
        raise ArgumentTypeError(f"{text!r} is not a size, such as 0, 512M or 4GiB")
    number, prefix, unit = found.groups()
    return int(float(number) * (1000 if unit == "b" else 1024) ** " kmgt".index(prefix or " "))


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"it must be at least {least}, not {text}")
        return int(text)

    return count


def count_or_all(text: str) -> int | str:
    if not re.fullmatch(r"all|\d{1,9}", text):
        raise ArgumentTypeError(f"{text!r} is neither a number of layers nor all")
    return text if text == "all" else int(text)


def switch(text: str) -> bool:
    on, off = ("on", "true", "yes", "1"), ("off", "false", "no", "0")
    if text.lower() not in on + off:
        raise ArgumentTypeError(f"{text!r} is neither on nor off")
    return text.lower() in on


def json_constraint(text: str) -> Constraint:
    """Parses Ollama's `--format`: the word json, for any object, or a JSON schema."""
    with suppress(ValueError, RecursionError):
        if isinstance(schema := {"type": "object"} if text.lower() == "json" else json.loads(text), dict):
            return Constraint("json", schema)
    raise ArgumentTypeError(f"{text!r:.40} is neither json nor a JSON schema")


def tokens(text: str) -> int:
    """Parses a number of tokens. As in the names of models, k is 1024 and M is 1024k."""
    if not (found := re.fullmatch(r"(-?\d{1,18})([km]?)", text.strip().lower().replace("_", ""))):
        raise ArgumentTypeError(f"{text!r} is not a number of tokens, such as 4096 or 32k")
    return int(found[1]) << 10 * " km".index(found[2] or " ")


def model(parser: ArgumentParser, nargs: str | None = None) -> None:
    forms = "demo, a path, an alias such as qwen3.5:4b, org/repo:QUANT, hf://org/repo[/file] or ollama://name"
    parser.add_argument("model", nargs=nargs, metavar="MODEL", help=forms)


def offline(parser: ArgumentParser) -> None:
    parser.add_argument("--offline", action="store_true", help="use only what is on this machine")


def as_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def backend(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("back end")
    add, either = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add("--backend", choices=BACKENDS, help="auto puts as much as fits on a GPU, if one works")
    either("--gpu", action="store_const", const=True, help="fail if no GPU can be used")
    either("--no-gpu", dest="gpu", action="store_const", const=False, help="never touch a GPU")
    add("--device", type=int, metavar="N", help="the GPU to use (default: 0)")
    add("--gpu-layers", type=int, metavar="N", help="layers on the GPU (default: as many as fit)")
    add("--cpu-experts", type=count_or_all, metavar="N|all", help="layers whose experts stay on the CPU")
    add("--gpu-memory", type=size, metavar="SIZE", help="the most GPU memory to take, such as 10G")
    add("--threads", type=int, metavar="N", help="CPU threads (default: the physical cores)")
    add("--kv-type", choices=KV_TYPES, help="auto takes 16 bits an element, and q8_0 half that")


def no_images(parser: ArgumentParser) -> None:
    parser.add_argument("--no-images", dest="images", action="store_false", help="use no vision encoder")


def base(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--base", metavar="MODEL", help="the model for a LoRA adapter (default: its config's)"
    )


def session(parser: ArgumentParser) -> None:
    base(parser)
    backend(parser)
    no_images(parser)
    add = parser.add_argument_group("images").add_argument
    add("--mmproj", metavar="FILE", help="the vision encoder (default: the one that comes with the model)")
    add("--image-tokens", type=int, metavar="N", help=f"the most for one image (default: {IMAGE_TOKENS})")
    add = parser.add_argument_group("context and cache").add_argument
    add("--context-length", type=tokens, metavar="N", help="tokens of prompt and reply (default: the file's)")
    add("--chat-template", metavar="FILE", help="a Jinja template in place of the file's")
    add("--tool-format", choices=("auto", *TOOL_FORMATS), help="how the model writes tool calls")
    add("--pooling", choices=POOLINGS, help="how an embedding model pools, if its file does not say")
    add("--cache-ram", type=size, metavar="SIZE", help="memory for checkpoints, such as 2G")
    add("--cache-disk", type=size, metavar="SIZE", help="disk space for checkpoints; 0 for none")
    add = parser.add_argument_group("speculative decoding").add_argument
    add("--draft", metavar="auto|off|ngram|mtp|MODEL", help="what drafts tokens; also an mtp-*.gguf")
    add("--draft-max", type=int, metavar="N", help="the most tokens in one draft")
    add("--draft-backend", choices=BACKENDS, help="the back end of a draft model")
    add("--draft-device", type=int, metavar="N", help="the GPU of a draft model")


def json_format(parser: ArgumentParser) -> None:
    parser.add_argument("--format", type=json_constraint, metavar="json", help="answer in JSON; or a schema")


def parallel(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--parallel", type=int, metavar="N", help="requests that advance together (default: 1)")


def reply(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("reply").add_argument
    add("--system", metavar="TEXT", help="the system prompt")
    add("--thinking", type=switch, metavar="on|off", help="reason first (default: the template's choice)")
    add("--thinking-budget", type=tokens, metavar="N", help="close the reasoning after this many tokens")
    add("--reasoning-effort", choices=EFFORTS, help="how hard to think; none turns thinking off")
    add("-n", "--max-tokens", type=tokens, metavar="N", help="the most tokens (default: the room left)")
    add("--stop", action="append", metavar="TEXT", help="end the answer at this text; may be repeated")
    add = parser.add_argument_group("sampling (default: what the file recommends, or else Qwen)").add_argument
    add("--temperature", type=float, metavar="X", help="0 always takes the likeliest token")
    add("--top-k", type=int, metavar="N", help="keep the N likeliest tokens; 0 keeps all")
    add("--top-p", type=float, metavar="X", help="keep the likeliest tokens up to this total probability")
    add("--min-p", type=float, metavar="X", help="keep tokens at least X times as likely as the best")
    add("--repeat-penalty", type=float, metavar="X", help="weakens tokens already seen; 1 is off")
    add("--repeat-last-n", type=int, metavar="N", help="how far back the penalties look; -1 is everything")
    add("--presence-penalty", type=float, metavar="X", help="subtracted from each token already seen")
    add("--frequency-penalty", type=float, metavar="X", help="subtracted for each time a token was seen")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")


def given(args: Namespace, kind: "type[DataclassInstance]") -> dict[str, Any]:
    """Returns the values of the flags that were given and are named after one of the dataclass's fields."""
    values = {field.name: getattr(args, field.name, None) for field in fields(kind)}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items() if v is not None}


def with_model_defaults(args: Namespace, model: str, system: bool) -> Namespace:
    """Fills the flags that were not given from an Ollama model's parameters, and its `system` if wanted."""
    from hybrid import hub  # `--help` does without it

    own = {name: value for name, value in hub.defaults_of(model).items() if system or name != "system"}
    return Namespace(**own | {k: v for k, v in vars(args).items() if v is not None or k not in own})


def settings_of(args: Namespace) -> Settings:
    values = given(args, Settings)
    if "chat_template" in values:
        values["chat_template"] = read_text(values["chat_template"])
    if getattr(args, "no_save", False) and values.setdefault("cache_disk", 0):  # the cache holds the text
        raise UsageError("--no-save contradicts --cache-disk")
    settings = Settings(**values)
    check_settings(settings)
    return settings


def request_of(args: Namespace) -> Request:
    """Builds a request that lacks only its prompt, and checks its numbers before any model loads."""
    request = Request(**given(args, Request), sampling=Sampling(**given(args, Sampling)), messages=())
    check_request(request, vocab=0)
    if (file := getattr(args, "json_schema", None)) is None:
        return replace(request, constraint=args.format)
    if args.format:
        raise UsageError("--format contradicts --json-schema")
    return replace(request, constraint=Constraint("json", read_json(file)))
