"""Opens the session of `run` and `chat`: on this user's running server if it has the model, or else here."""

import json
import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace

from hybrid import events
from hybrid.cli import terminal
from hybrid.cli.servers import NUMERIC_SETTINGS, Offer, find_offer
from hybrid.errors import NetworkError, RequestError
from hybrid.events import Event, Finished, Token
from hybrid.request import Request
from hybrid.session import RuntimeInfo, Session
from hybrid.settings import Settings
from hybrid.validate import flag


def open_session(model: str, settings: Settings, local: bool, load: bool = True) -> Session:
    session = Session.open(model, settings, load=False)
    if not local and (offer := find_offer(session.weights.file.paths[0], settings, exact=True)):
        differing = (name for name in NUMERIC_SETTINGS if offer.settings[name] != getattr(settings, name))
        own = "".join(f", with its {flag(name)} {offer.settings[name]}" for name in differing)
        terminal.note(f"hybrid: using the server at {offer.server.url}{own}; --local loads the model here")
        session = RemoteSession(session, offer)
    if load:
        session.load()
    return session


def events_of(session: Session, request: Request, cancel: threading.Event) -> Generator[Event, None, None]:
    """Runs a request. One for a server is not prepared here, which saves building the tokenizer."""
    if isinstance(session, RemoteSession):
        return session.send(request, cancel)
    return session.events(session.prepare(request), cancel)


class RemoteSession(Session):
    """Has a server run requests, without its defaults. It can still count tokens, from the file's header."""

    def __init__(self, header: Session, offer: Offer) -> None:
        settings = replace(
            header.settings, context_length=offer.context_length, parallel=offer.settings["parallel"]
        )
        super().__init__(header.name, header.weights, settings, load=False, vision=header.vision)
        self.offer, self.reported = offer, RuntimeInfo({}, backend="the server")
        self.lease = ExitStack()

    def load(self) -> None:
        self.lease.enter_context(self.offer.server.in_use())

    def unload(self) -> None:
        self.lease.close()

    @property
    def info(self) -> RuntimeInfo:
        return self.reported

    def send(self, request: Request, cancel: threading.Event) -> Generator[Event, None, None]:
        try:
            yield from self.receive(request, cancel)
        except RequestError:
            self.prepare(request)  # raises the same refusal with its figures, which a chat needs
            raise

    def receive(self, request: Request, cancel: threading.Event) -> Iterator[Event]:
        server, tokens, finished = self.offer.server, 0, False
        body = {"model": self.offer.name, "request": asdict(request)}
        with server.open("/owner/events", body, timeout=None) as response:
            for line in response:  # the server sends a blank one every few seconds
                if cancel.is_set() and not finished:
                    yield Finished("cancelled", completion_tokens=tokens)
                    return
                values = json.loads(line.strip() or "{}")
                if "error" in values:
                    raise server.failure(values["error"], response.status)
                if (kind := values.pop("type", None)) == "RuntimeInfo":
                    self.reported = RuntimeInfo(**values)
                elif kind:
                    yield (event := getattr(events, kind)(**values))
                    tokens += isinstance(event, Token)
                    finished = isinstance(event, Finished)
        if not finished:
            raise NetworkError(f"the server at {server.url} stopped in the middle of the reply")
