"""Whatever has happened before, a cached run's logits are a cold run's, bit for bit."""

import random

import numpy as np
import pytest

from hybrid.cache import disk_clear, disk_info, prefix_cache
from tests.support.cache import text

HEADER = [257, 10, 11]
RAM, DISK = (0, 150_000, 400_000, 1 << 28), (0, 600_000, 1 << 28, 1 << 28)


def render(chat):
    boundaries = np.cumsum([len(message) for message in chat]).tolist()
    return [token for message in chat for token in message] + HEADER, boundaries


@pytest.mark.parametrize("seed", range(6))
def test_edits_forks_evictions_cancellations_and_restarts_change_no_bit(rig, folder, seed, monkeypatch):
    if seed:  # at this pace the requests are a batch, of which little would reach the disk
        monkeypatch.setattr(prefix_cache, "ONE_OFF", 0)
    chance = random.Random(seed)
    kind = {"kv_type": ("f16", "q8_0")[seed % 2], "mtp": seed % 3 == 0}
    reference, chats, cached = rig(ram=0, disk=0, **kind), [[text(seed, 60)]], 0
    assert reference.runner.backend.name == "cpu"

    def message():
        return text(chance.getrandbits(32), chance.choice([1, 7, 33, 70, 140]))

    def start():
        ram = chance.choice(RAM)
        return rig(ram=ram, disk=chance.choice(DISK), **kind), ram

    processes = [start(), start()]
    for _ in range(60):
        which, chat = chance.randrange(2), chance.choice(chats[-3:])
        event = chance.choice(["turn"] * 4 + ["again", "edit", "fork", "new", "restart", "lose", "ahead"])
        at = chance.randrange(len(chat))
        if event == "turn":
            chat[6:] = [message()]
        elif event == "edit":
            chat[at] = chat[at][: chance.randrange(len(chat[at]))] + message()
        elif event in ("fork", "new"):
            chats.append(chat := [*chat[: at + 1 if event == "fork" else 1], message()])
        elif event == "restart":
            processes[which][0].close()
            processes[which] = start()
        elif event == "lose" and (files := sorted(folder.glob("*.[ks]*"))):
            chance.choice(files).unlink(missing_ok=True) if chance.random() < 0.8 else disk_clear()

        (process, ram), (tokens, boundaries) = processes[which], render(chat)
        reply = message()
        leave_at = chance.randrange(len(tokens)) if chance.random() < 0.2 else None
        cached += process.ask(tokens, boundaries * chance.randrange(2), reply, leave_at, event != "ahead")
        assert process.cache.nbytes <= ram
        if process.logits is not None:
            assert np.array_equal(process.logits, reference.cold(tokens))
            if chance.random() < 0.5:
                chat.append(HEADER * chance.randrange(2) + reply)
    assert cached > 2000 and disk_info()["bytes"] <= max(DISK)
