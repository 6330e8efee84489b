"""Models of the routes of llama.cpp's server."""

from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from hybrid.serve.schemas.base import Body, Integer, Items, Reply, Strings, omitted
from hybrid.serve.schemas.completions import Prompts
from hybrid.serve.schemas.openai import ChoicesRequest, Timings
from hybrid.serve.schemas.shared import TokenLogprob


class LlamaRequest(ChoicesRequest):
    """The fields that `/completion` and `/infill` share."""

    UNSUPPORTED: ClassVar[dict[str, Any]] = ChoicesRequest.UNSUPPORTED | {
        "n": 1,
        "n_cmpl": 1,
        "post_sampling_probs": False,
        "image_data": None,
    }

    n_probs: Integer = Field(default=0, description="Scores each token, with this many alternatives.")
    return_tokens: bool = False
    n_indent: Integer = Field(default=0, ge=0, description="Ends before a line that is indented less.")
    t_max_predict_ms: float = Field(default=0, description="Ends after this long, once a line is whole.")
    response_fields: Strings = Field(default_factory=list, description="Only these, as in timings/prompt_n.")


class LlamaCompletionRequest(LlamaRequest):
    prompt: Prompts = Field(description="Text or token ids.")


class ExtraFile(Body):
    text: str
    filename: str = "tmp"


class InfillRequest(LlamaRequest):
    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraFile] = Field(default_factory=list, description="Other files, as context.")
    prompt: str = Field(default="", description="Follows `input_prefix`.")
    samplers: Strings | None = Field(default=None, description="`infill` among them means greedy by default.")


class LlamaCompletion(Reply):
    """A whole reply or one event of a stream. With `response_fields`, a reply has those alone."""

    model_config = ConfigDict(extra="allow")

    content: str | None = omitted()
    tokens: list[int] | None = omitted()
    completion_probabilities: list[TokenLogprob] | None = omitted()
    stop: bool | None = omitted()
    model: str | None = omitted()
    stop_type: Literal["eos", "word", "limit"] | None = omitted()
    stopping_word: str | None = omitted()
    truncated: bool | None = omitted()
    tokens_predicted: int | None = omitted()
    tokens_evaluated: int | None = omitted()
    tokens_cached: int | None = omitted()
    timings: Timings | None = omitted()


class AppliedTemplate(Reply):
    prompt: str
