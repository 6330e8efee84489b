"""Models that several protocols share: sampling, function tools and log-probabilities."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from hybrid.serve.schemas.base import Body, Integer, JsonObject, OneOf, Other, Reply, Strings, aliased, shown

MAX_BIASES = 100_000
# llama.cpp's samplers that are implemented, in its default order, by their one-letter names.
SAMPLERS = {"e": "penalties", "k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature"}


def check_biases(given: Any) -> Any:
    """Stops at the first wrong entry, where pydantic would list them all."""
    if not isinstance(given, dict):
        return {} if given == [] else given
    if len(given) > MAX_BIASES:
        raise ValueError(f"has {len(given)} entries, over the limit of {MAX_BIASES}")
    for token, bias in given.items():
        if not re.fullmatch(r"-?[0-9]{1,18}", token):
            raise ValueError(f"must have token ids as its keys, not {shown(token)}")
        if type(bias) not in (int, float):
            raise ValueError(f"must map each id to a number, not {shown(bias)}")
    return given


def check_samplers(given: list[str]) -> list[str]:
    """Accepts llama.cpp's default order of any release. The samplers that we lack are off unless set."""
    names = re.split("[;,]", given[0]) if len(given) == 1 else given
    if len(names) == 1 and names[0] not in SAMPLERS.values():
        names = [SAMPLERS.get(letter, "") for letter in names[0][:100]]
    known, default = [name for name in names if name in SAMPLERS.values()], list(SAMPLERS.values())
    if any(given) and known not in (default, default[1:]):
        raise ValueError("is not supported in any order but llama.cpp's default; leave it out")
    return given


class SamplingFields(Body):
    """How to pick each token. A field that is left out takes the model's default."""

    UNSUPPORTED: ClassVar[dict[str, Any]] = {  # other servers' samplers
        "typical_p": 1,
        "tfs_z": 1,
        "top_a": 0,
        "top_n_sigma": -1,
        "mirostat": 0,
        "dynatemp_range": 0,
        "xtc_probability": 0,
        "dry_multiplier": 0,
        "min_tokens": 0,
        "length_penalty": 1,
        "use_beam_search": False,
        "no_repeat_ngram_size": 0,
        "bad_words": None,
        "allowed_token_ids": None,
        "stop_token_ids": None,
        "include_stop_str_in_output": False,
        "truncate_prompt_tokens": None,
        "lora": None,
    }

    temperature: float | None = None
    top_k: Integer | None = Field(default=None, description="0 or -1: no limit.")
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = aliased("repetition_penalty", "repeat_penalty")
    repeat_last_n: Integer | None = aliased("repeat_last_n", "repetition_penalty_range", "repetition_range")
    repeat_slope: float | None = aliased("repeat_slope", "repetition_penalty_slope", "repetition_slope")
    logit_bias: Annotated[dict[str, float], BeforeValidator(check_biases)] | None = None
    seed: Integer | None = None
    ignore_eos: bool = False
    samplers: Annotated[Strings, AfterValidator(check_samplers)] | None = Field(
        default=None, description="Only llama.cpp's default order is accepted, and it has no effect."
    )

    def bind(self, given: dict[str, Any], path: str) -> None:
        super().bind(given, path)
        self.ignore("samplers")


class Function(Body):
    """A function that the model may call. The chat template gets it as it is."""

    HANDED_ON = True

    function_name: str = Field(alias="name")
    description: Any = None
    parameters: Any = Field(default=None, description="The JSON schema of the arguments.")
    strict: Any = Field(default=None, description="If true, a grammar holds the arguments to the schema.")


class ChatFunctionTool(Body):
    type: Literal["function"] = "function"
    function: Function


ChatTool = Annotated[ChatFunctionTool | Other, OneOf()]


class FlatTool(Body):
    """A function tool whose fields are not nested under `function`."""

    function_name: str = Field(alias="name")
    description: str | None = None
    strict: bool = False


class SchemaHolder(Body):
    schema_: JsonObject | None = Field(default=None, alias="schema")


class Logprob(Reply):
    id: int
    token: str
    bytes: list[int]
    logprob: float


class TokenLogprob(Logprob):
    top_logprobs: list[Logprob]
