"""Turns a request into what the engine runs. It needs a model file's header, but none of its weights."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property

from hybrid.errors import RequestError
from hybrid.modelfile.config import read_config
from hybrid.modelfile.header import ModelFile
from hybrid.request import Request, Sampling
from hybrid.settings import Settings
from hybrid.text.attachments import VisionSupport, vision_support
from hybrid.text.defaults import read_recommended_sampling
from hybrid.text.embedding import EmbeddingInputs
from hybrid.text.grammar import Grammar, GrammarCompiler
from hybrid.text.preset import Preset
from hybrid.text.prompt import Prompt, PromptBuilder
from hybrid.text.tokenizer import Tokenizer
from hybrid.text.tools import Tools, resolve_tools
from hybrid.validate import check_request

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    """A request that has been checked, rendered and tokenised, and is ready for the queue."""

    request: Request
    prompt: Prompt
    tools: Tools
    max_tokens: int  # clamped to the room left in the context
    sampling: Sampling  # with its defaults filled in
    grammar: Grammar | None


class FrontEnd:
    """Prepares requests with one model's tokenizer, chat template and sampling defaults. Thread-safe."""

    def __init__(
        self, file: ModelFile, settings: Settings, no_vision: str | None = VisionSupport.refusal
    ) -> None:
        """`no_vision` says why the model has no vision encoder, or is None if it has one."""
        config = read_config(file)
        self._trained_length = config.context_length
        self.context_length = settings.context_length or config.context_length
        if self.context_length > config.context_length:
            log.warning(
                "--context-length %d is above the %d tokens that the model was made for; "
                "expect poor replies past that point",
                self.context_length,
                config.context_length,
            )
        tokenizer = Tokenizer(file.metadata)
        self.prompt_builder = PromptBuilder(
            file.metadata, tokenizer, settings, vision_support(tokenizer, settings, no_vision)
        )
        self.tokenizer = tokenizer.with_end_tokens(self.prompt_builder.end_tokens)
        self._embeddings = EmbeddingInputs(file, config, tokenizer, self.context_length)
        self._advice = read_recommended_sampling(
            file.metadata, file.paths[0].name, self.prompt_builder.has_thinking_switch
        )
        self._grammars = GrammarCompiler(self.tokenizer.verbatim(), self.prompt_builder.tool_format)

    @cached_property
    def defaults(self) -> Sampling:
        return self.defaults_under(Preset())

    def defaults_under(self, preset: Preset) -> Sampling:
        """Returns the sampling settings of a chat that sets none, and does not say whether to think."""
        greeting = preset.fill(Request(messages=[{"role": "user", "content": "Hello"}]))
        try:
            return self._sampling(greeting, self.prompt_builder.build(greeting, self._trained_length))
        except RequestError:  # a base model has no template
            return self._advice[False].in_force(greeting.sampling, plain_chat=False)

    def prepare(self, request: Request) -> Prepared:
        """Checks, renders and tokenises a request, and compiles its grammar. Raises RequestError.

        Only one fault of a request can show later: a grammar that llguidance gives up on in mid-answer.
        """
        request = self._embeddings.resolve(without_neutral_values(request))
        check_request(request, self.tokenizer.size)
        request = self.prompt_builder.apply_effort(request)
        tools = resolve_tools(request)
        prompt = self.prompt_builder.build(request, self.context_length, tools)
        room = self.context_length - len(prompt.tokens)
        return Prepared(
            request,
            prompt,
            tools,
            max_tokens=room if request.max_tokens is None else min(request.max_tokens, room),
            sampling=self._sampling(request, prompt),
            grammar=self._grammars.compile(request, tools),
        )

    def render(self, request: Request, limit: int) -> Prompt:
        """Builds the prompt of a request that will not run, and may have up to `limit` tokens."""
        return self.prompt_builder.build(request, limit)

    def _sampling(self, request: Request, prompt: Prompt) -> Sampling:
        plain_chat = request.messages is not None and not request.tools and request.constraint is None
        advice = self._advice[prompt.in_reasoning or prompt.opens_reasoning]
        return advice.in_force(request.sampling, plain_chat)


def without_neutral_values(request: Request) -> Request:
    """Drops the empty stop strings and the empty list of biases with which clients say "none"."""
    if isinstance(request.stop, list | tuple) and "" in request.stop:
        request = replace(request, stop=[stop for stop in request.stop if stop != ""])
    biases: object = request.sampling.logit_bias
    return replace(request, sampling=replace(request.sampling, logit_bias={})) if biases == [] else request
