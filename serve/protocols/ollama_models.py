"""Ollama's routes that describe the server and its models."""

import hashlib
import math
import time
from dataclasses import asdict

from hybrid.serve.models import ModelInfo, ServedModel, ServedModels
from hybrid.serve.protocols.ollama import error, now
from hybrid.serve.protocols.protocol import Protocol
from hybrid.serve.schema import Body, Empty, JsonObject, ReplyBody, aliased, omitted
from hybrid.session import Session
from hybrid.text.infill import infill_tokens
from hybrid.version import __version__

PROTOCOL = Protocol("Ollama", error)

API_VERSION = "0.13.4"  # clients compare it with Ollama's releases to learn which fields they may send
NEVER = "2999-01-01T00:00:00Z"
CENTURY = 100 * 365 * 86_400  # seconds


class ShowRequest(Body):
    model: str | None = aliased("model", "name")


class ModelDetails(ReplyBody):
    parent_model: str = ""
    format: str = "gguf"
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class OllamaModel(ReplyBody):
    name: str
    model: str
    modified_at: str
    size: int
    digest: str
    details: ModelDetails


class RunningModel(OllamaModel):
    size_vram: int
    context_length: int
    expires_at: str


class Tags(ReplyBody):
    models: list[OllamaModel]


class RunningModels(ReplyBody):
    models: list[RunningModel]


class ShowReply(ReplyBody):
    modelfile: str = ""
    parameters: str
    template: str
    system: str | None = omitted()
    details: ModelDetails
    model_info: JsonObject
    capabilities: list[str]
    modified_at: str


class Version(ReplyBody):
    version: str
    hybrid: str


def details(facts: ModelInfo) -> ModelDetails:
    count = facts.parameters
    return ModelDetails(
        family=facts.architecture,
        families=[facts.architecture],
        parameter_size=f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M",
        quantization_level=facts.quantisation,
    )


def model_card(model: ServedModel) -> OllamaModel:
    name, facts = model.name, model.facts()
    size, modified = facts.size, facts.modified.isoformat()
    # Clients use the digest only to tell models apart, which is not worth reading gigabytes for.
    digest = hashlib.sha256(f"{name} {size} {modified}".encode(errors="replace")).hexdigest()
    return OllamaModel(
        name=name, model=name, modified_at=modified, size=size, digest=digest, details=details(facts)
    )


@PROTOCOL.get("/api/tags", Tags)
def tags(body: Empty, served: ServedModels) -> Tags:
    """Lists the server's models, loaded or not."""
    return Tags(models=[model_card(model) for model in served.listed()])


@PROTOCOL.get("/api/ps", RunningModels)
def ps(body: Empty, served: ServedModels) -> RunningModels:
    """Lists the loaded models."""
    return RunningModels(models=[running(model) for model in served if model.session])


def running(model: ServedModel) -> RunningModel:
    listed, session, left = model_card(model), model.session, max(0, model.expires - time.monotonic())
    return RunningModel(
        **dict(listed),
        size_vram=min(listed.size, session.placement["gpu_bytes"]) if session and session.on_gpu else 0,
        context_length=model.known.context_length,
        expires_at=NEVER if left > CENTURY else now(later=left),
    )


@PROTOCOL.post("/api/show", ShowReply, example={})
def show(body: ShowRequest, session: Session) -> ShowReply:
    """Describes the model, with its template and metadata."""
    facts, template = ModelInfo.of(session.weights, session.settings), session.prompt_builder.template or ""
    info = {
        key: value
        for key, value in session.weights.file.metadata.items()
        if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    }
    info.pop("tokenizer.chat_template", None)
    info[f"{session.config.architecture}.context_length"] = session.context_length  # what clients budget by
    defaults = {
        key: value for key, value in asdict(session.defaults).items() if isinstance(value, int | float)
    }
    return ShowReply(
        parameters="\n".join(f"{k} {v}" for k, v in (defaults | {"num_ctx": session.context_length}).items()),
        template=template,
        details=details(facts),
        model_info=info,
        capabilities=capabilities(session),
        modified_at=facts.modified.isoformat(),
        system=session.preset.system or None,
    )


def capabilities(session: Session) -> list[str]:
    """Lists what the model can do, in Ollama's words."""
    if session.config.pooling:
        return ["embedding"]
    template = session.prompt_builder.template
    able = {
        "completion": True,
        "tools": "tools" in template,
        "thinking": "think" in template,
        "vision": session.prompt_builder.vision.refusal is None,
        "insert": {"prefix", "suffix", "middle"}
        <= infill_tokens(session.weights.file.metadata, session.tokenizer).keys(),
    }
    return [name for name in able if able[name]]


@PROTOCOL.get("/api/version", Version)
def version(body: Empty, served: ServedModels) -> Version:
    """Gives the Ollama release whose fields are understood, and this server's own version."""
    return Version(version=API_VERSION, hybrid=__version__)
