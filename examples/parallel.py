"""Answers several questions at once from asyncio: `python examples/parallel.py [MODEL]`."""

import asyncio
import sys

import hybrid


async def answer(session, question):
    stream = session.chat(question, thinking=False, stream=True)
    return "".join([event.text async for event in stream if isinstance(event, hybrid.Text)])


async def main(session):
    answers = await asyncio.gather(*(answer(session, f"Count to {last}.") for last in (3, 4, 5)))
    print(*answers, sep="\n")


with hybrid.load(sys.argv[1] if sys.argv[1:] else "demo", parallel=3) as session:
    asyncio.run(main(session))
