"""Writes a large reply's JSON a piece at a time, since one call of a serialiser holds the GIL to its end."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from pydantic import BaseModel, RootModel

PIECE_VALUES = 5000  # about two milliseconds of work

Dumps = Callable[[Any], str]


def json_pieces(reply: BaseModel, dumps: Dumps, exclude: set[str] | None = None) -> Iterator[str]:
    """Yields the text of `dumps(reply.model_dump())`, with the large fields last."""
    if isinstance(reply, RootModel):
        yield from value_pieces(reply.root, dumps)
        return
    exclude = exclude or set()
    fields = vars(reply)
    large = [name for name in fields if name not in exclude and size(fields[name]) > PIECE_VALUES]
    rest = dumps(reply.model_dump(exclude=exclude.union(large)))
    yield rest[:-1]
    for index, name in enumerate(large):
        key = type(reply).model_fields[name].serialization_alias or name
        yield f"{',' if index or rest != '{}' else ''}{dumps(key)}:"
        yield from value_pieces(fields[name], dumps)
    yield "}"


def value_pieces(value: Any, dumps: Dumps) -> Iterator[str]:
    if isinstance(value, BaseModel):
        yield from json_pieces(value, dumps)
    elif isinstance(value, list) and value:
        count = PIECE_VALUES // item_size(value)
        for start in range(0, len(value), count or 1):
            yield "," if start else "["
            if count:
                items = value[start : start + count]
                data = [each.model_dump() if isinstance(each, BaseModel) else each for each in items]
                yield dumps(data)[1:-1]
            else:
                yield from value_pieces(value[start], dumps)
        yield "]"
    else:
        yield dumps(value)


def size(value: Any) -> int:
    """Estimates how many JSON values a value holds."""
    if type(value) is list:
        return 1 + len(value) * item_size(value) if value else 1
    if type(value) in (dict, np.ndarray):
        return 1 + len(value)
    return 1 + sum(map(size, vars(value).values())) if hasattr(value, "__pydantic_fields_set__") else 1


def item_size(items: list[Any]) -> int:
    """Estimates an item's size: from all of a few, such as choices, or from the last of many."""
    return max(map(size, items)) if len(items) <= 16 else size(items[-1])
