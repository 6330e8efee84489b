"""Reads `hybrid serve --config FILE`: TOML whose keys are the verb's flags, for all models or for one."""

import difflib
import tomllib
from argparse import ArgumentParser
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hybrid.cli.files import read_text
from hybrid.errors import InputError, UsageError
from hybrid.serve.options import ServeOptions
from hybrid.settings import DRAFT_MODES

PATHS = ("chat_template", "mmproj", "audit_log")  # relative to the file's folder
PATHS_OR_NAMES = ("model", "draft", "base")  # likewise, if there is such a file
EXAMPLE = '[models."qwen3.5:4b"]'

Values = dict[str, Any]  # by the names that argparse gives the flags


@dataclass(frozen=True)
class ConfigFile:
    common: Values = field(default_factory=dict)
    models: dict[str, Values] = field(default_factory=dict)  # by each table's name
    folder: Path = Path()


def read_config(name: str, parser: ArgumentParser) -> ConfigFile:
    """Reads the file, and checks each value as `parser` would on the command line."""
    try:
        document = tomllib.loads(read_text(name))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{name} is not TOML: {error}") from None
    folder, tables = Path(name).expanduser().parent, document.pop("models", {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise UsageError(f"{name}: models must hold a table for each model, as in {EXAMPLE}")
    config = ConfigFile(read_table(document, parser, name, folder), {}, folder)
    if misplaced := config.common.keys() & {"model", "name"}:
        raise UsageError(f"{name}: {min(misplaced)} belongs in a model's table, such as {EXAMPLE}")
    for key, table in tables.items():
        where = f'{name}, [models."{key}"]'
        config.models[key] = values = read_table(table, parser, where, folder)
        if misplaced := values.keys() & {"default_models", *ServeOptions.__dataclass_fields__}:
            flag = min(misplaced).replace("_", "-")
            raise UsageError(f"{where}: {flag} is for the whole server; put it above the first table")
        if "model" in values:
            values.setdefault("name", key)
    return config


def read_table(table: Mapping[str, Any], parser: ArgumentParser, where: str, folder: Path) -> Values:
    values: Values = {}
    for key, value in table.items():
        try:
            name, value = read_value(key, value, parser)
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None
        may_be_file = name in PATHS_OR_NAMES and value not in DRAFT_MODES
        if name in PATHS or (may_be_file and (folder / value).exists()):
            value = type(value)(folder / Path(value).expanduser())
        values[name] = value
    return values


def read_value(key: str, value: Any, parser: ArgumentParser) -> tuple[str, Any]:
    """Returns a flag's name in the parsed arguments, and its value."""
    if isinstance(value, dict):
        raise UsageError(f"{key} cannot be a table; a name with a dot needs quotes, as in {EXAMPLE}")
    if key in ("model", "name"):
        if not isinstance(value, str) or not value:
            raise UsageError(f"{key} must be a string that is not empty")
        return key, value
    actions = {
        flag[2:]: action
        for action in parser._actions
        for flag in action.option_strings
        if flag.startswith("--") and flag not in ("--help", "--config", "--lease")
    }
    if not (action := actions.get(flag := key.replace("_", "-"))):
        near = difflib.get_close_matches(flag, actions, 1)
        raise UsageError(f"{key} is not a flag of `{parser.prog}`" + (f"; try {near[0]}" if near else ""))
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise UsageError(f"{key} must be true or false")
        return action.dest, action.const if value else False if action.const else action.default
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise UsageError(f"{key} must be a string or a number")
    words = [("on" if item else "off") if isinstance(item, bool) else item for item in items]
    parsed = getattr(parser.parse_args([f"--{flag}={word}" for word in words]), action.dest)
    if items and isinstance(value, list) and not isinstance(parsed, list):
        raise UsageError(f"{key} takes one value, not a list")
    if isinstance(value, bool) and not isinstance(parsed, bool):
        raise UsageError(f"{key} takes a value, not true or false")
    return action.dest, parsed
