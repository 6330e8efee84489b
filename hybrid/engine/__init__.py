"""Runs requests a step at a time, on the session's engine thread. Start with `loop.py`.

It knows nothing of protocols or terminals: prepared requests go in, and events come out.
"""
