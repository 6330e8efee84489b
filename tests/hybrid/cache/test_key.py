import time
from types import SimpleNamespace

import numpy as np

from hybrid.cache import cache_key, disk_info
from tests.support.cache import eventually, text

LAYOUT = SimpleNamespace(states=[(2, 3)], kv_rows=[(2, 1, 32)], kv_dtypes=[np.float16])
CPU = SimpleNamespace(name="cpu", arithmetic="cpu avx2 1")


def test_the_key_changes_with_each_part_of_the_layout():
    changes = {"states": [(3, 2)], "kv_rows": [(2, 2, 16)], "kv_dtypes": [np.uint8]}
    layouts = [LAYOUT, *(SimpleNamespace(**vars(LAYOUT) | {name: value}) for name, value in changes.items())]
    assert len({cache_key(layout, CPU) for layout in layouts}) == len(layouts)


def test_files_of_another_key_miss_and_give_up_their_room(rig, folder):
    prompt, old = text(0, 600), rig()
    old.cache.set_key("an earlier release's")
    old.ask(prompt, [595])
    old.close()
    stale, size = set(folder.glob("*.state")), disk_info()["bytes"]
    eventually(lambda: all(path.stat().st_mtime_ns < time.time_ns() for path in folder.glob("*.kv")))
    new = rig(disk=size + 1000)
    assert stale and new.ask(prompt, [595]) == 0
    new.close()
    assert not any(path.exists() for path in stale)
    assert rig().ask(prompt, [595]) == 595


def test_the_key_changes_with_the_back_ends_arithmetic():
    assert cache_key(LAYOUT, SimpleNamespace(name="cpu", arithmetic="cpu avx2 2")) != cache_key(LAYOUT, CPU)
