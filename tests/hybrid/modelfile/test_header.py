import os
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from hybrid.errors import ModelError, NotFoundError
from hybrid.kernels.tensor import Tensor, Type
from hybrid.modelfile.header import read_gguf, read_model
from hybrid.modelfile.strings import Strings
from tests.support.models import tensor, write
from tests.support.systems import needs_links, needs_posix

Value = gguf.GGUFValueType
NUMBERS = np.arange(384).reshape(2, 3, 64)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    path = tmp_path_factory.mktemp("header") / "sample.gguf"
    writer = gguf.GGUFWriter(path, "qwen35")
    writer.add_custom_alignment(64)
    for kind in set(Value) - {Value.STRING, Value.ARRAY}:
        value = {"I": -7, "U": 7, "F": 0.5, "B": True}[kind.name[0]]
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 3, Value.ARRAY, kind)
    writer.add_array("words", ["", "naïve", "東京"])
    for kind in (Type.F32, Type.BF16, Type.Q8_0, Type.Q4_0):
        writer.add_tensor(kind.name, tensor(NUMBERS, kind).data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_it_reads_what_the_gguf_library_reads(sample):
    ours, theirs = read_gguf(sample), gguf.GGUFReader(sample)
    expected = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    listed = {key: list(v) if isinstance(v, Strings | np.ndarray) else v for key, v in ours.metadata.items()}
    assert listed == expected
    assert {name: (t.type, t.shape, t.data.tobytes()) for name, t in ours.tensors.items()} == {
        t.name: (t.tensor_type, tuple(t.shape[::-1]), t.data.tobytes()) for t in theirs.tensors
    }


def patched(data, marker, skip, code, value):
    """With the number that lies `skip` bytes after `marker` replaced."""
    at = data.index(marker) + len(marker) + skip
    return data[:at] + struct.pack(code, value) + data[at + struct.calcsize(code) :]


DAMAGE = {
    "empty": lambda data: b"",
    "HTML page": lambda data: b"\n<!DOCTYPE html><title>404</title>",
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "not a GGUF": lambda data: b"PK\3\4" + data,
    "safetensors": lambda data: b'\x10\0\0\0\0\0\0\0{"a":',
    "version 50331648": lambda data: patched(data, b"GGUF", 0, ">I", 3),
    "tensors is the absurd count": lambda data: patched(data, b"GGUF", 4, "<Q", 1 << 60),
    "keys is the absurd count": lambda data: patched(data, b"GGUF", 12, "<Q", 1 << 60),
    "'words' is the absurd count": lambda data: patched(data, b"words", 8, "<Q", 1 << 60),
    "'words' needs": lambda data: patched(data, b"words", 16, "<Q", (1 << 64) - 1),
    "unknown value type 99": lambda data: patched(data, b"words", 0, "<I", 99),
    "general.alignment": lambda data: patched(data, b"general.alignment", 4, "<I", 0),
    "9 dimensions": lambda data: patched(data, b"Q8_0", 0, "<I", 9),
    "Q8_0 cannot hold": lambda data: patched(data, b"Q8_0", 4, "<Q", 33),
    "unknown weight type 999": lambda data: patched(data, b"Q8_0", 28, "<I", 999),
    "overlaps": lambda data: patched(data, b"Q8_0", 32, "<Q", 64),
    "not aligned": lambda data: patched(data, b"Q4_0", 32, "<Q", 2753),
    "'Q8_0' appears twice": lambda data: data.replace(b"Q4_0", b"Q8_0"),
    "'Q4_0' needs .* cut short": lambda data: data[:-100],
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(sample, tmp_path, cause):
    (tmp_path / "x.gguf").write_bytes(DAMAGE[cause](sample.read_bytes()))
    with pytest.raises(ModelError, match=rf"x\.gguf: .*{cause}"):
        read_gguf(tmp_path / "x.gguf")


def test_a_file_cut_anywhere_is_refused(sample, tmp_path):
    path = tmp_path / "x.gguf"
    path.write_bytes(sample.read_bytes())
    for size in range(path.stat().st_size - 64, -1, -7):
        os.truncate(path, size)
        with pytest.raises(ModelError):
            read_gguf(path)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(NotFoundError):
        read_gguf(tmp_path / "absent")


@needs_posix("FIFOs")
def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ModelError, match="not a regular file"):
        read_gguf(tmp_path / "pipe")


@examples(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 1200), st.binary(min_size=1, max_size=8)), min_size=1, max_size=4))
def test_any_overwritten_header_is_read_or_refused_in_one_line(sample, edits):
    data, path = bytearray(sample.read_bytes()), sample.with_name("fuzzed.gguf")
    for at, junk in edits:
        data[at : at + len(junk)] = junk
    path.write_bytes(data)
    try:
        file = read_model(path)
    except ModelError as error:
        assert str(error).isprintable()
    else:
        assert sum(each.data.nbytes for each in file.tensors.values()) < len(data)
        assert all(len(list(v)) == len(v) for v in file.metadata.values() if isinstance(v, Strings))


def split(folder, **changes):
    """Three files, the first without tensors. `changes` replace the last one's keys."""
    parts = [{}, {"a": tensor(NUMBERS)}, {"b": tensor(-NUMBERS)}]
    paths = [folder / f"m-{number:05}-of-00003.gguf" for number in (1, 2, 3)]
    for number, path in enumerate(paths):
        keys = {"split.no": number, "split.count": 3, "split.tensors.count": 2}
        write(path, keys | [{"general.name": "first"}, {}, changes][number], parts[number])
    return paths


@pytest.mark.parametrize("linked", [False, pytest.param(True, marks=needs_links)])
def test_a_split_model_is_read_whole_from_any_of_its_files(tmp_path, linked):
    paths = split(tmp_path)
    if linked:
        (tmp_path / "link").symlink_to(paths[0])
    for path in [tmp_path / "link"] if linked else paths:
        file = read_model(path)
        assert file.metadata["general.name"] == "first"
        assert file.paths == tuple(paths)
        assert np.array_equal(file.tensors["b"].floats(), -file.tensors["a"].floats())


def test_split_files_that_do_not_belong_together_are_refused(tmp_path):
    paths = split(tmp_path, **{"split.no": 1})
    with pytest.raises(ModelError, match="file 3 of 3"):
        read_model(paths[0])
    write(paths[2], {"split.no": 2, "split.count": 3}, {"a": tensor(NUMBERS)})
    with pytest.raises(ModelError, match="tensor a is in an earlier file"):
        read_model(paths[0])
    write(paths[2], {"split.no": 2, "split.count": 3}, {})
    with pytest.raises(ModelError, match="is 2, but the files hold 1"):
        read_model(paths[0])
    paths[2].unlink()
    with pytest.raises(NotFoundError, match=r"m-00003-of-00003\.gguf"):
        read_model(paths[0])
    with pytest.raises(ModelError, match="one of 3 split files"):
        read_model(paths[0].rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize("stored", [Type.Q2_0, Type.PQ2_0], ids=lambda kind: kind.name)
def test_the_two_layouts_under_q2_0s_number_are_told_apart_by_their_offsets(tmp_path, stored):
    data = np.random.default_rng(0).integers(
        64, size=(40, 256 // stored.block * stored.block_bytes), dtype=np.uint8
    )
    own = Tensor("", stored, data)
    path = write(tmp_path / "m", {}, {"first": own, "norm": tensor(np.ones(5)), "final": own})
    shape = struct.pack("<QQ", 256, 40)
    whole = path.read_bytes().replace(shape + struct.pack("<I", stored), shape + struct.pack("<I", Type.Q2_0))
    path.write_bytes(whole)
    for name in ("first", "final"):
        np.testing.assert_array_equal(read_gguf(path).tensors[name].floats(), own.floats())
    (tmp_path / "cut").write_bytes(whole[:-160])  # by just what the last would save as PQ2_0
    with pytest.raises(ModelError, match=r"cut short|damaged"):
        read_gguf(tmp_path / "cut")
