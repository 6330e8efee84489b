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
from typing import Self

from hybrid import hub
from hybrid.errors import HybridError, NetworkError, NotFoundError, UsageError
from hybrid.hub import names, ollama
from hybrid.hub.catalog import text_models
from hybrid.models.weights import Weights, read_weights
from hybrid.serve.options import ModelOptions
from hybrid.session import Session, name_of
from hybrid.settings import DRAFT_MODES, Settings
from hybrid.text.preset import Preset
from hybrid.warn import WarnOnce

log = logging.getLogger("hybrid.serve")

RESCAN_SECONDS = 1.0  # between two looks for models that were pulled or removed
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
    embeds: bool = False

    @classmethod
    def of(cls, weights: Weights, settings: Settings) -> Self:
        path, tensors, config = weights.file.paths[0], weights.file.tensors.values(), weights.config
        types: Counter[str] = Counter()
        for tensor in tensors:
            types[tensor.type.name] += math.prod(tensor.shape)
        return cls(
            path,
            modified(path),
            config.architecture,
            size=sum(tensor.data.nbytes for tensor in tensors),
            parameters=types.total(),
            quantisation=types.most_common(1)[0][0],
            context_length=settings.context_length or config.context_length,
            embeds=config.pooling is not None,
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
            with contextlib.suppress(HybridError, OSError):  # a request for the model will be told why
                self.note(read_weights(hub.peek(self.options.source, offline=True)), self.configured()[0])
        return self.known


class ServedModels:
    """A server's models, in order. With `local`, which gives their options, all those on this machine too."""

    def __init__(
        self, named: Sequence[ServedModel], local: Callable[[str], ModelOptions] | None = None
    ) -> None:
        counts = Counter(model.name for model in named)
        if twice := [name for name, count in counts.items() if count > 1]:
            raise UsageError(f"two models are called {twice[0]}; tell them apart with --name")
        self.named, self.all, self.local = named, list(named), local
        self.only = named[0] if len(named) == 1 and not local else None  # it is loaded at the start
        self.in_use = self.only  # the model of the running or the last request
        self._scanning, self._scanned = threading.Lock(), -math.inf
        self._warned = WarnOnce()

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
        self.scan()

    def scan(self) -> None:
        """Follows the models on this machine, and learns their aliases. It reads no header."""
        with self._scanning:
            if time.monotonic() < self._scanned + RESCAN_SECONDS:
                return
            before, found = {model.options.source: model for model in self.all}, list(self.named)
            # The first model answers to unknown names, which the demo is least fit for.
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

    def pick(self, name: object, embeds: bool = False) -> ServedModel:
        """Returns the model that a request names, or else the first of the kind that its route needs."""
        name = "" if name is None else str(name)[:500]
        if name and (model := self.find(name)):
            return model
        usable = (each for each in self if each in self.named or each.facts().path)
        model = self.only or next((each for each in usable if each.facts().embeds == embeds), self.all[0])
        if name and self._warned.due(name):
            log.warning("there is no model %.100a, so %s answers for it", name, model.name)
        return model


def common_spelling(name: str) -> str:
    """Reduces a model's name to what its spellings share."""
    name = name.lower().removeprefix(ollama.SCHEME).removesuffix(":latest")
    with contextlib.suppress(HybridError):
        name = str(names.parse(name) or name).lower()  # an alias becomes its repository
    return name.removeprefix("hf://").removesuffix(".gguf")


def file_spelling(path: Path) -> str:
    """Returns the common spelling of a file's name, without a split file's numbers."""
    return re.sub(r"-\d{5}-of-\d{5}$", "", common_spelling(path.name))
