"""Holds a conversation, and prints each answer as it is written: `python examples/chat.py [MODEL]`."""

import sys

import hybrid

with hybrid.load(sys.argv[1] if sys.argv[1:] else "demo") as session:
    messages = []
    for question in ("Hello", "What is the capital of France?"):
        messages.append({"role": "user", "content": question})
        answer = ""
        for event in session.chat(messages, stream=True):
            if isinstance(event, hybrid.Text):
                print(event.text, end="", flush=True)
                answer += event.text
        print()
        messages.append({"role": "assistant", "content": answer})
