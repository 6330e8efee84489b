"""Lets the model call a Python function until it can answer: `python examples/tools.py [MODEL]`."""

import sys

import hybrid


def get_weather(city: str) -> str:
    print(f"get_weather({city!r})")
    return f"sunny in {city}"


with hybrid.load(sys.argv[1] if sys.argv[1:] else "demo") as session:
    print(session.act("What is the weather in Oslo?", tools=[get_weather]).text)
