"""Builds the request of `hybrid run` from its flags and inputs, and describes the reply as JSON."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any

from hybrid.cli import flags
from hybrid.cli.screen import rate
from hybrid.errors import UsageError
from hybrid.reply import Reply
from hybrid.request import Json, Request
from hybrid.session import Session
from hybrid.validate import flag

Part = str | Json  # a text, or an image


def build_request(args: Namespace) -> Request:
    for name in ("system", "thinking", "thinking_budget", "reasoning_effort", "chat_template", "image"):
        if args.raw and getattr(args, name) is not None:
            raise UsageError(f"--raw uses no chat template, so {flag(name)} cannot apply")
    return flags.request_of(args)


def input_names(args: Namespace) -> list[str]:
    return [*(args.input or []), *["-"] * (args.question == "-")]


def questions_of(args: Namespace) -> list[str]:
    """Returns the question, if there is one. A PROMPT of `-` is none: it names standard input."""
    questions = [text for text in (args.question, args.flagged_question) if text is not None]
    if len(questions) > 1:
        raise UsageError("give the prompt once, either as PROMPT or with --prompt")
    return [] if args.question == "-" else questions


def with_prompt(request: Request, parts: Sequence[Part], system: str | None, raw: bool) -> Request:
    if not raw:
        first = [{"role": "system", "content": system}] if system else []
        return replace(request, messages=[*first, {"role": "user", "content": content_of(parts)}])
    if not all(isinstance(part, str) for part in parts):
        raise UsageError("--raw uses no chat template, so it cannot take an image")
    return replace(request, prompt=joined([*map(str, parts)]), messages=None)


def content_of(parts: Sequence[Part]) -> str | list[Json]:
    """Returns a message's content: one text, or else the images and each run of texts between them."""
    content = list[Json]()
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            content.append({"type": "text", "text": joined([*map(str, run)]).rstrip("\n")})
        else:
            content += (part for part in run if not isinstance(part, str))
    return content[0]["text"] if all(isinstance(part, str) for part in parts) else content


def joined(parts: list[str]) -> str:
    return "".join(part.rstrip("\n") + "\n\n" for part in parts[:-1]) + parts[-1]


def summary(model: str, session: Session, reply: Reply) -> dict[str, Any]:
    """Builds the object that `--json` prints."""
    choice, settings = reply.choices[0], session.settings
    done = choice.finished
    unbuilt = session.backend == "numpy" and settings.backend != "numpy"
    calls = {"tool_calls": [*map(asdict, choice.tool_calls)]} if choice.tool_calls else {}
    return {
        "model": model,
        "text": choice.text,
        "reasoning": choice.reasoning,
        **calls,
        "tokens": reply.token_ids,
        "prompt_tokens": reply.prompt_tokens,
        "cached_tokens": reply.cached_tokens,
        "tokens_generated": done.completion_tokens,
        "finish_reason": done.reason,
        "tok_per_sec": round(rate(done.completion_tokens, done.decode_seconds), 2),
        "inference_time_ms": round(1000 * (done.prefill_seconds + done.decode_seconds), 2),
        "used_gpu": session.on_gpu,
        "backend": {
            "requested": "cuda" if settings.gpu else settings.backend,
            "ran": session.backend,
            "fell_back": session.fallbacks > 0 or unbuilt,
        },
        "fallback_reason": session.fallback_reason or ("back end cpu is unavailable" if unbuilt else None),
        "draft": session.drafting
        | {"accepted": done.accepted_draft_tokens, "rejected": done.rejected_draft_tokens},
    }
