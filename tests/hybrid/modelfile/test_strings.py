"""Arrays of strings, found all at once or one by one."""

import mmap
import struct
import tracemalloc

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hybrid.modelfile.strings import find_strings, guess_offsets

awkward = st.lists(st.sampled_from([b"\0", b"\0" * 7, b"\1", b"a", b"\xc4", b"\xa0", b"x" * 128]), max_size=4)


def mapped(strings, before=b"\0\0\0", after=b"", cut=0):
    raw = before + b"".join(struct.pack("<Q", len(each)) + each for each in strings) + after
    data = mmap.mmap(-1, len(raw) - cut)
    data.write(raw[: len(raw) - cut])
    return data


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(awkward.map(b"".join), max_size=8), awkward.map(b"".join), st.sampled_from([0, 100]))
@example([b"a\0", b"\0b"], b"", 100)
@example([b"\xc4", b"\xa0"], b"", 100)
def test_any_bytes_are_read_back_string_by_string(strings, after, plain):
    strings = [b"a"] * plain + strings
    found = find_strings(mapped(strings, after=after), 3, len(strings))
    assert list(found) == [each.decode(errors="replace") for each in strings]
    assert [found[index] for index in range(len(found))] == list(found)
    assert found.offsets[-1] == 3 + sum(8 + len(each) for each in strings)


def test_a_vocabulary_with_long_tokens_is_found_all_at_once():
    strings = [b"ab"] * 100 + ["Ġ".encode() * 128, b"x" * 257, b"c"]
    assert len(guess_offsets(mapped(strings), 3, len(strings))) == len(strings) + 1


@pytest.mark.parametrize("cut", range(1, 31))
@pytest.mark.parametrize("plain", [0, 100])
def test_an_array_that_is_cut_short_needs_more_than_the_file_has(cut, plain):
    data = mapped([b"a"] * plain + [b"ab", b"c", b"def"], cut=cut)
    assert len(data) - 3 < find_strings(data, 3, plain + 3) <= 9 * plain + 30


def test_a_damaged_count_costs_less_memory_than_the_file_has_bytes():
    data = mapped([b"a"] * 100, after=b"\xff" * (64 << 20))
    tracemalloc.start()
    try:
        assert find_strings(data, 3, 4 << 20) > len(data) > tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_an_absurd_length_is_reported_as_it_is():
    assert find_strings(mapped([b"ab"], after=b"\xff" * 8 + b"a"), 3, 2) == 18 + 2**64 - 1
