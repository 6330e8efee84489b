"""Picks the likeliest of some labels, with nothing sampled: `python examples/classify.py [MODEL]`."""

import sys

import hybrid

CITIES = ["Berlin", "Paris", "Rome"]

with hybrid.load(sys.argv[1] if sys.argv[1:] else "demo") as session:
    for country in ("France", "Italy"):
        question = [{"role": "user", "content": f"What is the capital of {country}?"}]
        scores = session.score(question, [f"The capital of {country} is {city}." for city in CITIES])
        print(f"{country}: {CITIES[scores.index(max(scores))]}")
