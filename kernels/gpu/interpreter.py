"""Spares Triton's interpreter the work that takes most of its time, and that changes no result."""

from dataclasses import replace
from functools import cache
from typing import Any

from triton.runtime.interpreter import InterpretedFunction, interpreter_builder


@cache
def speed_up() -> None:
    # It checks for overflow, and then drops the verdict unless it is debugging.
    options = interpreter_builder.options
    interpreter_builder.options = replace(options, sanitize_overflow=options.debug)

    # It patches its language anew for each call inside a kernel, though a function's first call does for all.
    patching_call, called = InterpretedFunction.__call__, set[object]()

    def call(function: Any, *args: object, **kwargs: object) -> object:
        if function.fn in called:
            return function.rewrite()(*args, **kwargs)
        called.add(function.fn)
        return patching_call(function, *args, **kwargs)

    InterpretedFunction.__call__ = call
