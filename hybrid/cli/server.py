"""Runs `hybrid serve`."""

import gc
import math
import os
from argparse import Namespace
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from hybrid.cli import flags, terminal
from hybrid.cli.config import ConfigFile, Values, read_config
from hybrid.cli.parser import parser_of
from hybrid.errors import UsageError
from hybrid.serve.options import ModelOptions, ServeOptions
from hybrid.text import preset

if TYPE_CHECKING:
    from hybrid.serve.models import ServedModels


def serve(args: Namespace) -> None:
    # Pydantic would search every installed package for plugins, which would then see each request.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    gc.disable()  # imports make little garbage, and looking for it slows the start; `run` turns it on again
    try:
        models, options = configure(args)
        from hybrid.serve.server import run

        run(models, options)
    finally:
        gc.enable()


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
    options = ServeOptions(**flags.given(Namespace(**config.common | typed), ServeOptions))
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
        named = [model(source, name, table_for(source, name)) for source, name in zip_longest(sources, names)]
        for key in config.models.keys() - used:
            terminal.complain(f"{args.config} has a table for {key}, which is not being served", "warning")
        return ServedModels(named), options
    listed = {table_for(each.name, each.path.name): each.name for each in text_models()}
    beside = {key: str(config.folder / key) for key in config.models if os.path.isfile(config.folder / key)}
    named = [model(listed.get(key) or beside.get(key, key), table=key) for key in config.models]
    return ServedModels(named, lambda source: replace(common, source=source)), options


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
    )
