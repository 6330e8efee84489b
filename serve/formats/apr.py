"""apr's plain routes for raw text and token ids, and `/props`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from hybrid.events import Event, Text, Token
from hybrid.reply import fold
from hybrid.request import Json, Request
from hybrid.serve.failure import Failure
from hybrid.serve.fields import Fields
from hybrid.serve.formats import shared
from hybrid.serve.formats.encoder import Encoder, Wire, sse
from hybrid.session import Session
from hybrid.validate import check_ids

DEFAULT_MAX_TOKENS = 50


def error(failure: Failure) -> Json:
    return {"error": failure.message, "code": failure.code}


def generate(body: Fields, session: Session, streamed: bool = False) -> "Generate":
    """Greedy, as apr is, unless a strategy or a temperature is given."""
    body.get("model_id", str, "model")
    body.refuse(stream=streamed, n=1)
    sampling, strategy = shared.sampling(body), body.option("strategy", "greedy", "top_k", "top_p")
    if strategy == "greedy" or (strategy is None and sampling.temperature is None):
        sampling = replace(sampling, temperature=0.0)
    elif sampling.temperature is None:
        sampling = replace(sampling, temperature=1.0)
    limit = body.get("max_tokens", int)
    request = Request(
        prompt=body.values("prompt", int)
        if isinstance(body.raw("prompt"), list)
        else body.need("prompt", str),
        sampling=sampling,
        max_tokens=DEFAULT_MAX_TOKENS if limit is None else limit,
        stop=body.values("stop", str),
        ignore_eos=bool(body.get("ignore_eos", bool)),
    )
    return Generate(session, [request], streamed)


class Generate(Encoder):
    """One event for each token but the end token. A token waits for the next, to carry all of its text."""

    token: int | None = None
    text = ""
    count = 0

    def feed(self, event: Event) -> Iterator[str]:
        if isinstance(event, Text):
            self.text += event.text
        elif isinstance(event, Token) and event.part != "end":
            yield self.flush()
            self.token, self.count = event.id, self.count + 1

    def flush(self) -> str:
        if self.token is None:
            return ""
        frame = sse({"token_id": self.token, "text": self.text}, "token")
        self.token, self.text = None, ""
        return frame

    def end(self) -> str:
        return self.flush() + sse({"num_generated": self.count}, "done")

    def fail(self, failure: Failure) -> str:
        return self.flush() + sse(error(failure), "error")

    def fold(self, events: Sequence[Event]) -> Json:
        choice = fold(events).choices[0]
        ids = [token.id for token in choice.tokens if token.part != "end"]
        return {"token_ids": ids, "text": choice.text, "num_generated": len(ids)}


def tokenize(body: Fields, session: Session) -> Json:
    body.get("model_id", str, "model")
    text = body.need("text", str)
    if len(text) > shared.MAX_COUNTED:
        raise body.error("text", f"has {len(text)} characters, over the limit of {shared.MAX_COUNTED}")
    ids = session.tokenizer.encode(text)
    return {"token_ids": ids, "num_tokens": len(ids)}


def detokenize(body: Fields, session: Session) -> Json:
    body.get("model_id", str, "model")
    key = "tokens" if "tokens" in body.data else "token_ids"
    body.need(key, list)
    check_ids(ids := body.values(key, int), session.tokenizer.size, key)
    return {"text": session.tokenizer.decode(ids)}


def props(body: Fields, session: Session) -> Json:
    return {
        "model": session.name,
        "chat_template": session.prompter.template,
        "tool_format": session.prompter.tool_format,
        "context_length": session.context_length,
        "defaults": asdict(session.defaults),
        "backend": session.backend,
        "backend_detail": session.backend_detail,
        "kv_type": session.settings.kv_type,
        "drafting": session.drafting,
    }


WIRE = Wire(
    routes=(
        ("POST", "/generate", generate),
        ("POST", "/stream/generate", lambda body, session: generate(body, session, streamed=True)),
        ("POST", "/tokenize", tokenize),
        ("POST", "/detokenize", detokenize),
        ("GET", "/props", props),
    ),
    prefixes=("/generate", "/stream/", "/tokenize", "/detokenize", "/props"),
    error=error,
)
