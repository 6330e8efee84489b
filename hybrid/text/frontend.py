"""Turns a request into what the engine runs. It needs a model file's header, but none of its weights."""

import logging
from dataclasses import dataclass, replace

from hybrid.errors import ContextLengthError, RequestError
from hybrid.modelfile.header import ModelFile
from hybrid.models.registry import read_config
from hybrid.request import Request, Sampling
from hybrid.settings import Settings
from hybrid.text.defaults import read_recommended_sampling
from hybrid.text.embedding import EmbeddingInputs, EmbeddingRequest, RerankRequest
from hybrid.text.grammar import GrammarCompiler, Matcher
from hybrid.text.infill import infill_tokens
from hybrid.text.preset import Preset
from hybrid.text.prompt import Prompt, PromptBuilder
from hybrid.text.prompt.attachments import VisionSupport, vision_support
from hybrid.text.prompt.effort import apply_effort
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
    max_tokens: int  # at most the positions that the prompt leaves free
    sampling: Sampling  # with its defaults filled in
    grammar: Matcher | None  # each choice follows a fresh copy
    ends: tuple[str, ...] = ()  # texts that end the reply as stop strings do, but are not reported
    labels: tuple[int, ...] = ()  # for a reranker: the rows of the head whose logits are its result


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
        self.tokenizer = tokenizer = Tokenizer(file.metadata)
        self.prompt_builder = PromptBuilder(
            file.metadata, tokenizer, settings, vision_support(tokenizer, settings, no_vision)
        )
        tokenizer.end_tokens = self.prompt_builder.end_tokens
        self._embeddings = EmbeddingInputs(file, config, tokenizer, self.context_length)
        self._recommended = read_recommended_sampling(
            file.metadata, file.paths[0].name, self.prompt_builder.has_thinking_switch
        )
        self._infill_tokens = infill_tokens(file.metadata, tokenizer)
        self.grammars = GrammarCompiler(self.tokenizer.verbatim(), self.prompt_builder.tool_format)

    def defaults_under(self, preset: Preset) -> Sampling:
        """Returns the sampling settings of a chat that sets none, and does not say whether to think."""
        greeting = preset.fill(Request(messages=[{"role": "user", "content": "Hello"}]))
        try:
            return self._sampling(greeting, self.render(greeting, self._trained_length))
        except RequestError:  # a base model has no template
            return self._recommended[False].in_force(greeting.sampling, plain_chat=False)

    def prepare(self, request: Request) -> Prepared:
        """Checks, renders and tokenises a request, and compiles its grammar. Raises RequestError.

        A request that passes can still be refused in mid-answer, if llguidance gives up on its grammar.
        """
        request, tools, prompt = self._build(request, self.context_length)
        if isinstance(request, RerankRequest):  # a checkpoint there serves the query's other documents
            prompt = replace(prompt, boundaries=(request.shared,))
        free = self.context_length - len(prompt.tokens)
        fills_gap = request.messages is None and self._infill_tokens.get("prefix") in prompt.tokens
        return Prepared(
            request,
            prompt,
            tools,
            max_tokens=free if request.max_tokens is None else min(request.max_tokens, free),
            sampling=self._sampling(request, prompt),
            grammar=self.grammars.compile(request, tools),
            ends=tuple(self.tokenizer.decode([end]) for end in self._infill_tokens.values() if fills_gap),
            labels=self._embeddings.labels() if isinstance(request, RerankRequest) else (),
        )

    def render(self, request: Request, limit: int) -> Prompt:
        """Builds the prompt of a request that will not run, and so may have up to `limit` tokens."""
        return self._build(request, limit)[2]

    def _build(self, request: Request, limit: int) -> tuple[Request, Tools, Prompt]:
        if isinstance(request.stop, list | tuple):  # clients say "none" with an empty string
            request = replace(request, stop=[stop for stop in request.stop if stop != ""])
        try:
            request = self._embeddings.resolve(request)
            check_request(request, self.tokenizer.size)
            request = apply_effort(request, self.prompt_builder.efforts)
            tools = resolve_tools(request)
            return request, tools, self.prompt_builder.build(request, limit, tools)
        except ContextLengthError as error:
            error.path = "prompt" if request.messages is None else "messages"
            if isinstance(request, EmbeddingRequest | RerankRequest):
                error.args = (str(error).replace("leaves no room for a reply", "does not fit"),)
            raise

    def _sampling(self, request: Request, prompt: Prompt) -> Sampling:
        plain_chat = request.messages is not None and not request.tools and request.constraint is None
        recommended = self._recommended[prompt.in_reasoning or prompt.opens_reasoning]
        return recommended.in_force(request.sampling, plain_chat)
