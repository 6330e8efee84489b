"""Answers several inputs at once, and shows the answers in the inputs' order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")

AHEAD = 8  # inputs taken for each slot, so that one long answer leaves no other slot idle


def answer_in_order(
    items: Iterable[Item],
    answer: Callable[[Item, threading.Event], Answer],
    show: Callable[[Answer], None],
    slots: int,
) -> None:
    """Shows each answer once those before it are shown, even while the next input is awaited.

    Ctrl-C, or a failure to answer or to show, sets the event that `answer` is given.
    """
    cancel, showing = threading.Event(), deque[Future[None]]()

    def show_next(answered: Future[Answer]) -> None:
        try:
            if not cancel.is_set():
                show(answered.result())
        except BaseException:
            cancel.set()
            raise

    with ThreadPoolExecutor(slots) as pool, ThreadPoolExecutor(1) as printer:
        try:
            for item in items:
                showing.append(printer.submit(show_next, pool.submit(answer, item, cancel)))
                while showing and (showing[0].done() or len(showing) >= AHEAD * slots):
                    showing.popleft().result()
            for shown in showing:
                shown.result()
        except Exception:
            wait(showing)  # the inputs before an unreadable one are still answered
            raise
        finally:
            cancel.set()
