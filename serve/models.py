"""The models that a server offers: their names, how each is opened, and what is known without loading it."""

import contextlib
import logging
import math
import re
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Self

from hybrid import hub
from hybrid.errors import HybridError, NetworkError, NotFoundError, RequestError, UsageError
from hybrid.hub import names, ollama
from hybrid.hub.catalog import text_models
from hybrid.models.weights import Weights, read_weights
from hybrid.serve.api_error import ApiError
from hybrid.serve.options import ModelOptions
from hybrid.session import Session, name_of
from hybrid.settings import DRAFT_MODES, Settings
from hybrid.text.defaults import model_names
from hybrid.text.preset import Preset
from hybrid.warn import WarnOnce

log = logging.getLogger("hybrid.serve")

RESCAN_SECONDS = 1.0  # between two looks for models that were pulled or removed
MAX_NAMED = 50  # models in an error message
Kind = Literal["chat", "embedding", "rerank"]
NONE_OF_KIND = {
    "chat": "; none is a chat model",
    "embedding": "; none is an embedding model (if one is, say how it pools with --pooling)",
    "rerank": "; none is a reranker",
}
NO_TIME = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class ModelInfo:
    """What the lists say of a model. The defaults stand for a file that cannot be read."""

    path: Path | None = None
    modified: datetime = NO_TIME
    architecture: str = ""
    size: int = 0
    parameters: int = 0
    quantisation: str = ""
    context_length: int = 0
    trained_length: int = 0
    kind: Kind = "chat"

    @property
    def embeds(self) -> bool:
        """Whether it reads texts and writes none, as rerankers do too."""
        return self.kind != "chat"

    @classmethod
    def of(cls, weights: Weights, settings: Settings) -> Self:
        path, tensors, config = weights.file.paths[0], weights.file.tensors.values(), weights.config
        types: Counter[str] = Counter()
        for tensor in tensors:
            types[tensor.type.name] += math.prod(tensor.shape)
        pooling = settings.pooling or config.pooling
        # Qwen3-Reranker is published as an ordinary language model, so only its name tells.
        titles = " ".join(model_names(weights.file.metadata, path.name)).lower()
        reranks = pooling == "rank" or (not pooling and "rerank" in titles)
        return cls(
            path,
            modified(path),
            config.architecture,
            size=sum(tensor.data.nbytes for tensor in tensors),
            parameters=types.total(),
            quantisation=types.most_common(1)[0][0],
            context_length=settings.context_length or config.context_length,
            trained_length=config.context_length,
            kind="rerank" if reranks else "embedding" if pooling else "chat",
        )


def modified(path: Path) -> datetime:
    """Returns when a file was written. It may have been removed since it was mapped."""
    try:
        return datetime.fromtimestamp(path.stat().st_mtime, UTC)
    except OSError:
        return NO_TIME


class ServedModel:
    """One model of the server. `ModelPool` loads and unloads it; any thread may read its attributes."""

    def __init__(self, options: ModelOptions) -> None:
        self.options = options
        self.name = options.name or name_of(options.source)
        self.spellings = {
            common_spelling(self.name),
            common_spelling(options.source),
            file_spelling(Path(options.source)),
        }
        self.session: Session | None = None  # while the model is loaded
        self.opening = threading.Lock()
        self.loading = self.failed = False
        self.stale: str | None = None  # why it must be loaded again, until it has been
        self.keep = options.idle_unload  # seconds; a request's `keep_alive` holds until the model is unloaded
        self.used = 0.0  # when its last request ended, on the monotonic clock
        self.loads = self.requests = self.past_fallbacks = 0
        self.known = ModelInfo()
        self._opened: Callable[[], Session | None] = lambda: None

    @property
    def state(self) -> str:
        if self.loading or self.stale:
            return "loading"
        return "loaded" if self.session else "failed" if self.failed else "unloaded"

    @property
    def on_gpu(self) -> bool:
        return (session := self.session) is not None and session.on_gpu

    @property
    def fallbacks(self) -> int:
        return self.past_fallbacks + (session.fallbacks if (session := self.session) else 0)

    @property
    def expires(self) -> float:
        return self.used + self.keep

    def held(self) -> Session | None:
        """Returns the loaded session, or else an unloaded one that a request still holds."""
        return self.session or self._opened()

    def forget(self) -> None:
        """Makes the next request read the file anew."""
        self._opened = lambda: None

    def open(self, download: bool = False) -> Session:
        """Opens a session, which reads only the header."""
        session = self.new_session(download)
        self.note(session.weights, session.settings)
        self._opened = weakref.ref(session)
        return session

    def new_session(self, download: bool) -> Session:
        settings, preset = self.configured(download)
        try:
            session = Session.open(self.options.source, settings, load=False)
        except NetworkError:
            if download:
                raise
            raise NotFoundError(
                f"it is not on this machine, and no request starts a download; "
                f"run `hybrid pull {self.options.source}`"
            ) from None
        session.name, session.preset = self.name, preset
        return session

    def configured(self, download: bool = False) -> tuple[Settings, Preset]:
        """Returns the settings and the defaults: the flags', and below them an Ollama model's own."""
        own, settings = hub.defaults_of(self.options.source), self.options.settings
        settings = replace(
            settings,
            context_length=settings.context_length or own.get("context_length"),
            threads=settings.threads or own.get("threads"),
            offline=settings.offline or not download,
        )
        return settings, Preset.of({**own, **self.options.defaults})

    def fetch(self) -> None:
        """Downloads and converts what the model lacks, its draft model included."""
        settings, _ = self.configured(download=True)
        self.note(hub.load(self.options.source, settings)[0], settings)
        if settings.draft not in DRAFT_MODES:
            hub.resolve(settings.draft, settings.offline)

    def note(self, weights: Weights, settings: Settings) -> None:
        self.known = ModelInfo.of(weights, settings)
        self.spellings.add(file_spelling(weights.file.paths[0]))

    def facts(self) -> ModelInfo:
        """Returns the facts, reading the header if the file is new or has changed. Call it off the loop."""
        known = self.known
        if not self.held() and (not known.path or modified(known.path) != known.modified):
            try:
                self.note(read_weights(hub.peek(self.options.source, offline=True)), self.configured()[0])
                self.failed = False
            except (HybridError, OSError):  # a request for the model will be told why
                self.failed = True
        return self.known


class ServedModels:
    """A server's models, in order, and the rules for which of them answers a request."""

    def __init__(
        self,
        named: Sequence[ServedModel],
        local: Callable[[str], ModelOptions] | None = None,
        defaults: Sequence[str] = (),
        exact: bool = False,
    ) -> None:
        """`local` adds the models on this machine, and gives their options. `defaults` is `--default-model`.

        `exact` says that the command did not name these models one by one, so none answers to other names.
        """
        counts = Counter(model.name for model in named)
        if twice := [name for name, count in counts.items() if count > 1]:
            raise UsageError(f"two models are called {twice[0]}; tell them apart with --name")
        self.named, self.all, self.local = named, list(named), local
        self.only = named[0] if len(named) == 1 and not local else None  # it is loaded at the start
        self.in_use = self.only  # the model of the running or the last request
        self._scanning, self._scanned = threading.Lock(), -math.inf
        self._warned, self.exact = WarnOnce(), exact or local is not None
        self.defaults = [model for name in defaults if (model := self.find(name))]
        if missing := [name for name in defaults if not self.find(name)]:
            raise UsageError(f"--default-model: {self.not_found(missing[0])}")

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self.all)

    def fetch(self) -> None:
        """Fetches the models that were named. One's failure is only logged, unless none is left to serve."""
        errors = []
        for model in self.named:
            try:
                model.fetch()
            except (HybridError, OSError) as error:
                log.error("%s cannot be loaded: %s", model.name, error)
                model.failed = True
                errors.append(error)
        if len(errors) == len(self.named) and not self.local:
            raise errors[0]
        kinds = Counter(model.known.kind for model in set(self.defaults) if model.facts().path)
        if twice := [kind for kind, count in kinds.items() if count > 1]:
            raise UsageError(f"--default-model names more than one {twice[0]} model")
        self.scan()

    def scan(self) -> None:
        """Follows the models on this machine, and learns their aliases. It reads no header."""
        with self._scanning:
            if time.monotonic() < self._scanned + RESCAN_SECONDS:
                return
            before, found = {model.options.source: model for model in self.all}, list(self.named)
            # The first model answers requests that name none, which the demo is least fit for.
            for each in sorted(text_models(), key=lambda each: each.name == "demo"):
                same = [m for m in self.named if m.known.path == each.path or m.options.source == each.name]
                if self.local and not any(m.name == each.name or not m.options.name for m in same):
                    same = [before.get(each.name) or ServedModel(self.local(each.name))]
                    found += [model for model in same if model not in found]
                for model in same:
                    model.spellings |= {common_spelling(each.name), file_spelling(each.path)}
            self.all = found + [model for model in self.all if model not in found and model.held()]
            self._scanned = time.monotonic()

    def listed(self) -> list[ServedModel]:
        if self.local:
            self.scan()
        return self.all

    def find(self, name: str) -> ServedModel | None:
        """Returns the model of this name, or else the first that has it as another spelling."""
        spelling = common_spelling(name)

        def search() -> ServedModel | None:
            exact = (model for model in self if model.name == name)
            spelt = (model for model in self if spelling in model.spellings)
            return next(exact, None) or next(spelt, None)

        if not (model := search()) and self.local:
            self.scan()
        return model or search()

    def candidates(self, name: str, kind: Kind, exact: bool = False) -> Iterator[ServedModel]:
        """Yields the model that a request is for, and with no name, those to try if it cannot be opened.

        With `exact`, no model answers to a name that is not its own.
        """
        if not name:
            if not self.default(kind):
                if kind == "rerank":  # any chat model would give scores, and they would mean nothing
                    raise RequestError(
                        "this server has no reranker; add one, such as qwen3-reranker:0.6b", "model"
                    )
                yield self.all[0]  # which says why it cannot answer
            yield from self._of_kind(kind)
        elif model := self.find(name):
            yield model
        elif not exact and (model := self._stand_in(kind)):
            if self._warned.due(name):
                log.warning("there is no model %.100a, so %s answers for it", name, model.name)
            yield model
        else:
            raise self.not_found(name, "" if exact or self.default(kind) else NONE_OF_KIND[kind])

    def default(self, kind: Kind) -> ServedModel | None:
        """Returns the model that answers a request with no name."""
        return next(self._of_kind(kind), None)

    def not_found(self, name: str, remark: str = "") -> ApiError:
        names = [model.name for model in self]
        listed = ", ".join(names[:MAX_NAMED]) + ", ..." * (len(names) > MAX_NAMED)
        message = f"model {name!r:.100} not found; this server has {listed}{remark}"
        return ApiError(404, "model_not_found", message, "model")

    def _of_kind(self, kind: Kind) -> Iterator[ServedModel]:
        """Yields the models of a kind in the order of preference, and last those that failed to load."""
        failed = []
        for model in dict.fromkeys([*self.defaults, *self.listed()]):
            if model.facts().kind == kind and model.known.path:
                if model.failed:
                    failed.append(model)
                else:
                    yield model
        yield from failed

    def _stand_in(self, kind: Kind) -> ServedModel | None:
        """Returns the model that answers to unknown names, if the command leaves no doubt which that is."""
        for chosen in (self.defaults, [] if self.exact else self.named):
            # A file that cannot be read may be of any kind.
            fitting = [model for model in chosen if model.facts().kind == kind or not model.known.path]
            if len(set(fitting)) == 1:
                return fitting[0]
        return None


def common_spelling(name: str) -> str:
    """Reduces a model's name to what its spellings share."""
    name = name.lower().removeprefix(ollama.SCHEME).removesuffix(":latest")
    with contextlib.suppress(HybridError):
        name = str(names.parse(name) or name).lower()  # an alias becomes its repository
    return name.removeprefix("hf://").removesuffix(".gguf")


def file_spelling(path: Path) -> str:
    """Returns the common spelling of a file's name, without a split file's numbers."""
    return re.sub(r"-\d{5}-of-\d{5}$", "", common_spelling(path.name))
