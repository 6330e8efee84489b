"""Runs `hybrid serve`."""

import gc
import logging
import math
import os
import secrets
import signal
import sys
import threading
import time
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from hybrid.cli import flags, registry, terminal
from hybrid.cli.config import ConfigFile, Values, read_config
from hybrid.cli.parser import parser_of
from hybrid.cli.servers import LOOPBACK, Server
from hybrid.errors import UsageError
from hybrid.serve.options import ModelOptions, ServeOptions
from hybrid.text import preset

if TYPE_CHECKING:
    from hybrid.serve.models import ServedModels

log = logging.getLogger("hybrid.serve")

LEASE_POLL = 0.25  # seconds


def serve(args: Namespace) -> None:
    # Pydantic would search every installed package for plugins, which would then see each request.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    gc.disable()  # imports make little garbage, and looking for it slows the start; `run` turns it on again
    try:
        models, options = configure(args)
        from hybrid.serve.server import run

        with ExitStack() as until_stopped:
            run(models, options, listening=partial(announce, options, args.lease, until_stopped))
    finally:
        gc.enable()


def announce(options: ServeOptions, lease: str | None, until_stopped: ExitStack, port: int) -> None:
    """Lets this user's other commands find the server."""
    server = Server(LOOPBACK.get(options.host, options.host), port, options.owner_key, lease=lease)
    try:
        until_stopped.enter_context(registry.recorded(registry.SERVER, **asdict(server)))
    except OSError as error:
        log.warning("`hybrid run` and `hybrid chat` will not find this server: %s", error)
    if lease:
        threading.Thread(target=stop_when_unused, args=(lease,), daemon=True).start()


def stop_when_unused(lease: str) -> None:
    while registry.is_leased(lease):
        time.sleep(LEASE_POLL)
    signal.raise_signal(signal.SIGINT if sys.platform == "win32" else signal.SIGTERM)


def configure(args: Namespace) -> "tuple[ServedModels, ServeOptions]":
    """Works out the models and the options. A flag beats a model's table, which beats the file's top."""
    from hybrid.hub.catalog import text_models
    from hybrid.serve.models import ServedModel, ServedModels, common_spelling, file_spelling

    parser = parser_of("serve")
    config = read_config(args.config, parser) if args.config else ConfigFile()
    typed = {name: value for name, value in vars(args).items() if value != parser.get_default(name)}
    sources, names = typed.pop("model", []), typed.pop("name", [])
    if len(names) > len(sources) or not all(names):
        raise UsageError("each --name gives a name to one MODEL, in their order")
    given = flags.given(Namespace(**config.common | typed), ServeOptions)
    options = ServeOptions(**given, owner_key=secrets.token_urlsafe(24))
    defaults = (config.common | typed).get("default_models") or ()
    common, used = model_options("", config.common | typed), set()

    def model(source: str, name: str | None = None, table: str | None = None) -> ServedModel:
        if table is None:
            return ServedModel(replace(common, source=source, name=name))
        used.add(table)
        own = model_options(source, config.common | config.models[table] | typed)
        return ServedModel(replace(own, name=name or own.name))

    def table_for(source: str, *others: str | None) -> str | None:
        """Finds a model's table. One that has a `model` of its own answers only to its exact name."""
        spellings = {
            common_spelling(source),
            file_spelling(Path(source)),
            *(common_spelling(other) for other in others if other),
        }
        spelt = (
            key
            for key, own in config.models.items()
            if "model" not in own and common_spelling(key) in spellings
        )
        return source if source in config.models else next(spelt, None)

    if sources:
        pairs = [pair for source, name in zip_longest(sources, names) for pair in expand(source, name)]
        named = [model(source, name, table_for(source, name)) for source, name in pairs]
        for key in config.models.keys() - used:
            terminal.complain(f"{args.config} has a table for {key}, which is not being served", "warning")
        exact = [source for source, _ in pairs] != sources  # a folder names no model
        return ServedModels(named, defaults=defaults, exact=exact), options
    listed = {table_for(each.name, each.path.name): each.name for each in text_models()}
    beside = {key: str(config.folder / key) for key in config.models if os.path.isfile(config.folder / key)}
    named = [model(listed.get(key) or beside.get(key, key), table=key) for key in config.models]
    return ServedModels(named, lambda source: replace(common, source=source), defaults=defaults), options


def expand(source: str, name: str | None) -> list[tuple[str, str | None]]:
    """Lists a folder's models and their names. A MODEL that is one model, folder or not, stays as it is."""
    from hybrid.hub.catalog import folder_models

    folder = Path(os.path.expanduser(source))
    if source in ("", "demo") or not folder.is_dir() or any(folder.glob("*.safetensors")):
        return [(source, name)]
    found = folder_models(folder)
    if len(found) < 2 and all(path.is_file() and path.parent == folder for path in found.values()):
        return [(source, name)]
    if name:
        raise UsageError(f"{source} is a folder of models, which their files name; --name cannot apply")
    return [(str(path), name) for name, path in found.items()]


def model_options(source: str, values: Values) -> ModelOptions:
    """Checks one model's flags, before anything is downloaded or loaded."""
    defaults = {name: values[name] for name in preset.FLAGS if values.get(name) is not None}
    preset.Preset.of(defaults)
    settings, idle_unload = flags.settings_of(Namespace(**values)), values.get("idle_unload")
    return ModelOptions(
        values.get("model", source),
        values.get("name"),
        settings,
        defaults,
        math.inf if idle_unload is None else idle_unload,
        max_thinking=values.get("max_thinking"),
    )
