"""Reads the text of an attached file: a PDF's, or a text file's."""

import hashlib
import io
import json
import logging
import threading
from functools import cache
from typing import TYPE_CHECKING

from hybrid.errors import HybridError, RequestError
from hybrid.text.meter import Abandoned, spend

if TYPE_CHECKING:
    from cachetools import LRUCache

REMEMBERED_CHARACTERS = 16 << 20
# The bytes that a PDF's pages may unpack to: a fixed amount, and more in proportion to the file's size.
MAX_UNPACKED, UNPACKED_PER_BYTE = 1 << 20, 40
OPERATOR_BYTES = 4  # what each drawing operator counts as, since a page may draw one part many times
NO_TEXT = "[Page {} has no text.]"

lock = threading.Lock()


def is_pdf(head: bytes) -> bool:
    return head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-")


def document_text(data: bytes, name: str) -> str:
    """Returns the text of a PDF or a text file. Raises RequestError, which names the file."""
    if not is_pdf(data):
        return plain_text(data, name)
    digest = hashlib.sha256(data).digest()
    with lock:
        if digest in remembered():
            return remembered()[digest]
    if len(text := pdf_text(data, name)) <= REMEMBERED_CHARACTERS:
        with lock:
            remembered()[digest] = text
    return text


@cache
def remembered() -> "LRUCache[bytes, str]":
    """Holds the latest PDFs' texts by digest, since a conversation's files are sent again with every turn."""
    from cachetools import LRUCache

    return LRUCache(REMEMBERED_CHARACTERS, len)


def plain_text(data: bytes, name: str) -> str:
    encoding = json.detect_encoding(data)  # by the BOM, or by where the zero bytes are
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise RequestError.at(
            name,
            f"is not a PDF or {encoding.removesuffix('-sig').upper()} text: line {line} holds the byte "
            f"0x{error.object[error.start]:02x}; save it as a PDF, or as text in UTF-8",
        ) from None
    if "\0" in text:
        raise RequestError.at(name, "is not a PDF or text: it holds a zero byte")
    return io.StringIO(text, newline=None).read()  # with any line ends as \n


def pdf_text(data: bytes, name: str) -> str:
    """Returns a PDF's pages with blank lines between them, and then what was filled into its form."""
    import pypdf
    from pypdf.errors import FileNotDecryptedError

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it warns of each fault that it mends
    left = limit = MAX_UNPACKED + UNPACKED_PER_BYTE * len(data)

    def use(size: int) -> None:
        nonlocal left
        spend()
        if (left := left - size) < 0:
            raise RequestError.at(name, f"unpacks to over {limit} bytes, the limit for a PDF of its size")

    pages = []
    try:
        with pypdf.apply_configuration(zlib_maximum_output_length=limit, lzw_maximum_output_length=limit):
            reader = pypdf.PdfReader(io.BytesIO(data))
            for page in reader.pages:
                use(0 if (contents := page.get_contents()) is None else len(contents.get_data()))
                pages.append(page.extract_text(visitor_operand_before=lambda *_: use(OPERATOR_BYTES)).strip())
                use(len(pages[-1]))
            fields = reader.get_fields() or {}
            form = "\n".join(f"{key}: {value}" for key, field in fields.items() if (value := field.get("/V")))
    except (HybridError, MemoryError, Abandoned):
        raise
    except FileNotDecryptedError:
        raise RequestError.at(name, "is a PDF that needs a password; save a copy without one") from None
    except Exception as error:  # pypdf raises many kinds
        raise RequestError.at(name, f"is a PDF that cannot be read: {error!s:.120}") from None
    if not any(pages) and not form:
        raise RequestError.at(name, "is a PDF with no text, as a scan is; attach its pages as images")
    pages = [text or NO_TEXT.format(number) for number, text in enumerate(pages, 1)]
    return "\n\n".join([*pages, form]).rstrip()
