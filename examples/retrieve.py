"""Finds notes by embedding, reranks them, and answers from the best.

    python examples/retrieve.py qwen3.5:4b qwen3-embedding:0.6b qwen3-reranker:0.6b

With no names, `demo` plays all three parts, which shows the steps but ranks at random.
"""

import sys

import hybrid

NOTES = ["The Seine flows through Paris.", "Rome has seven hills.", "Bread needs flour, water and salt."]
QUESTION = "What is the capital of France?"

writer, embedder, reranker = sys.argv[1:] or ["demo"] * 3

with hybrid.load(embedder, pooling="last") as session:
    similarity = session.embed(NOTES) @ session.embed(QUESTION)
nearest = [NOTES[index] for index in similarity.argsort()[-2:]]

with hybrid.load(reranker) as session:
    _, best = max(zip(session.rerank(QUESTION, nearest), nearest, strict=True))
print(f"Note: {best}", file=sys.stderr)

with hybrid.load(writer) as session:
    print(session.chat(QUESTION, system=f"Use this note: {best}").text)
