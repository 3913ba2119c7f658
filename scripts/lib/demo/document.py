"""Reads a text file, or says why it cannot. An encoding is never guessed."""

import codecs
import re
from pathlib import Path

from errors import DemoError

_NOT_TEXT = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a Word, OpenDocument or ZIP file",
    b"\xd0\xcf\x11\xe0": "a Word file",
    b"{\\rtf": "rich text (RTF)",
    b"\x1f\x8b": "compressed",
}
# These only improve a message. UTF-32 comes first, since one of its marks begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_DOS_END = "\x1a"
# Text has tabs, line and page breaks and a terminal's escapes, but no other control characters.
# An escape and a dollar sign begin the Japanese or Korean of an ISO 2022 encoding.
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]|\x1b\$")
_NAME_IT = (
    "save it as UTF-8, or name its encoding with --encoding, such as cp1252 (Western Europe), "
    "cp1250 (Central Europe) or utf-16-le"
)


def _decode(path: Path, data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except LookupError as error:
        raise DemoError(f"--encoding {encoding} is not a known text encoding") from error
    except UnicodeDecodeError as error:
        for name, marks in _BYTE_ORDER_MARKS.items():
            if data.startswith(marks) and codecs.lookup(encoding).name == "utf-8":
                raise DemoError(f"{path} is {name.upper()}; add --encoding {name}") from error
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise DemoError(
            f"line {line} of {path} is not {encoding}. Unless the file is damaged, {_NAME_IT}"
        ) from error
    except UnicodeError as error:
        raise DemoError(f"{path} is not {encoding}; {_NAME_IT}") from error


def read_document(path: Path, encoding: str) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DemoError(f"cannot read {path}: {error.strerror}") from error
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise DemoError(f"{path} is {kind}; save it as plain text first")

    text = _decode(path, data, encoding).replace("\ufeff", "").removesuffix(_DOS_END)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise DemoError(
            f"{path} holds binary data ({control[0]!r} in line {line}). If it is text, {_NAME_IT}"
        )
    text = text.strip()
    if not text:
        raise DemoError(f"{path} is empty")
    return text
