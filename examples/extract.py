"""Gets an answer as a typed object: `python examples/extract.py [MODEL]`."""

import sys
from typing import Literal

from pydantic import BaseModel

import hybrid


class Capital(BaseModel):
    city: Literal["Madrid", "Paris", "Rome"]


with hybrid.load(sys.argv[1] if sys.argv[1:] else "demo") as session:
    print(repr(session.chat("What is the capital of Italy?", response_format=Capital).parsed))
