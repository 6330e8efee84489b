"""Models of Ollama's API."""

import math
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from hybrid.request import Effort
from hybrid.serve.schemas.base import (
    Body,
    Integer,
    Items,
    JsonObject,
    ModelName,
    OneOf,
    Reply,
    Stops,
    aliased,
    omitted,
    shown,
)
from hybrid.serve.schemas.shared import ChatTool, SamplingFields, TokenLogprob

Images = Annotated[Any, Field(description="Images in base64, for a model that can see.")]


UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
NUMBER, UNIT = r"(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})", "|".join(UNITS)


def seconds(value: Any) -> float | None:
    """Reads a number of seconds, or a duration as Go writes it, such as 1h30m. A negative one has no end."""
    if value == "":
        return None
    if type(value) in (int, float) or (isinstance(value, str) and re.fullmatch(f"[-+]?{NUMBER}", value)):
        total = float(value)
    elif isinstance(value, str) and re.fullmatch(f"[-+]?(?:{NUMBER}(?:{UNIT})){{1,8}}", value):
        total = sum(float(number) * UNITS[unit] for number, unit in re.findall(f"({NUMBER})({UNIT})", value))
        total *= -1 if value.startswith("-") else 1
    else:
        raise ValueError(f'must be a number of seconds or a duration such as "5m", not {shown(value)}')
    return math.inf if total < 0 else total


KeepAlive = Annotated[
    float | None,
    BeforeValidator(seconds, json_schema_input_type=float | str),
    Field(description='How long the model stays loaded: seconds, or as in "5m". 0 unloads it; -1 keeps it.'),
]


class OllamaOptions(SamplingFields):
    num_predict: Integer | None = Field(default=None, description="-1 or -2: no limit.")
    stop: Stops | None = None


class OllamaRequest(Body):
    model: ModelName = None
    stream: bool = True
    keep_alive: KeepAlive = None
    options: OllamaOptions = Field(default_factory=OllamaOptions)
    format: Annotated[Literal["", "json"] | JsonObject, OneOf()] = ""
    think: Annotated[bool | Effort, OneOf()] | None = None
    logprobs: bool | None = None
    top_logprobs: Integer | None = None


class OllamaTurn(Body):
    role: str = Field(examples=["user"])
    content: Any = Field(
        default=None, description="Text, or text parts as in OpenAI's chat.", examples=["Hello"]
    )
    thinking: str | None = None
    tool_calls: Items[JsonObject] | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None
    images: Images = None


class OllamaChatRequest(OllamaRequest):
    messages: Items[OllamaTurn] = Field(default_factory=list)
    tools: Items[ChatTool] = Field(default_factory=list)


class OllamaGenerateRequest(OllamaRequest):
    UNSUPPORTED: ClassVar[dict[str, Any]] = dict.fromkeys(("template", "context"))

    prompt: str = ""
    system: str | None = None
    suffix: str = Field(default="", description="The text that follows the reply. No template applies.")
    raw: bool = False
    images: Images = None


class ShowRequest(Body):
    model: str | None = aliased("model", "name")


class OllamaError(Reply):
    error: str


class OllamaFunction(Reply):
    index: int
    name: str
    arguments: JsonObject


class OllamaCall(Reply):
    id: str
    function: OllamaFunction


class OllamaMessage(Reply):
    role: Literal["assistant"] = "assistant"
    content: str = ""
    thinking: str | None = omitted()
    tool_calls: list[OllamaCall] | None = omitted()


class OllamaReply(Reply):
    """A whole reply, or one line of a stream. Only the last line has counts and durations (in ns)."""

    model: str
    created_at: str
    done: bool = False
    done_reason: Literal["stop", "length", "load", "unload"] | None = omitted()
    logprobs: list[TokenLogprob] | None = omitted()
    total_duration: int | None = omitted()
    load_duration: int | None = omitted()
    prompt_eval_count: int | None = omitted()
    prompt_eval_cached_count: int | None = omitted()
    prompt_eval_duration: int | None = omitted()
    eval_count: int | None = omitted()
    eval_duration: int | None = omitted()


class OllamaChatReply(OllamaReply):
    message: OllamaMessage


class OllamaGenerateReply(OllamaReply):
    response: str = ""
    thinking: str | None = omitted()
    tool_calls: list[OllamaCall] | None = omitted()


class ModelDetails(Reply):
    parent_model: str = ""
    format: str = "gguf"
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class OllamaModel(Reply):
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


class Tags(Reply):
    models: list[OllamaModel]


class RunningModels(Reply):
    models: list[RunningModel]


class ShowReply(Reply):
    modelfile: str = ""
    parameters: str
    template: str
    system: str | None = omitted()
    details: ModelDetails
    model_info: JsonObject
    capabilities: list[str]
    modified_at: str


class Version(Reply):
    version: str
    hybrid: str
