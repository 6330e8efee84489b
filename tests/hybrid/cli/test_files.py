import pytest

from hybrid.cli.files import read_text
from hybrid.errors import InputError

TEXT = "naïve 日本語 🦙\n\n  second\u2028line\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_reads_alike_however_it_was_saved(tmp_path, encoding, mark, line_end):
    (tmp_path / "text").write_bytes((mark + TEXT.replace("\n", line_end)).encode(encoding))
    assert read_text(str(tmp_path / "text")) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a\n" * 9000 + b"caf\xe9", "line 9001 .*0xe9"),
        (b"GGUF\3\0\0\0", "zero byte"),
        (b"\xff\xfea\0b", "UTF-16"),
    ],
)
def test_other_bytes_are_refused_with_the_cause(tmp_path, data, cause):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_text(str(tmp_path / "text"))
