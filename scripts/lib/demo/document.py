"""Reads a text file however it was saved, or says why it cannot."""

import re
from dataclasses import dataclass
from pathlib import Path

import chardet

_NOT_TEXT = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a Word, OpenDocument or ZIP file",
    b"\xd0\xcf\x11\xe0": "a Word file",
    b"{\\rtf": "rich text (RTF)",
    b"\x1f\x8b": "compressed",
}
# Valid UTF-8 and a byte order mark leave no doubt. Any other answer of chardet is a guess.
_CERTAIN = {"ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32"}
_DOS_END = "\x1a"
# Text has tabs, line and page breaks and a terminal's escapes, but no other control characters.
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_NAME_IT = "name its encoding with --encoding, or save it as UTF-8"


class DocumentError(Exception):
    """The message is for the user."""


@dataclass(frozen=True)
class Document:
    text: str
    guessed_encoding: str | None  # Set when the file does not prove its encoding.


def _binary(path: Path, text: str) -> DocumentError:
    where = ""
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        where = f" ({control[0]!r} in line {line})"
    return DocumentError(f"{path} holds binary data{where}; if it is text, {_NAME_IT}")


def _detect(path: Path, data: bytes) -> str:
    sample = data.removesuffix(_DOS_END.encode())
    era = chardet.EncodingEra.MODERN_WEB
    encoding = chardet.detect(sample, encoding_era=era, max_bytes=len(data) + 1)["encoding"]
    if encoding is None:
        raise _binary(path, data.decode("ascii", "replace"))
    return encoding.lower()


def _decode(path: Path, data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except LookupError as error:
        raise DocumentError(f"--encoding {encoding} is not a known text encoding") from error
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise DocumentError(
            f"{path}, read as {encoding}, is damaged or cut short in line {line}; "
            f"mend it, or {_NAME_IT}"
        ) from error
    except UnicodeError as error:
        raise DocumentError(f"{path} is not text in {encoding}; {_NAME_IT}") from error


def _refuse_damaged_utf8(path: Path, data: bytes) -> None:
    """One stray byte rules UTF-8 out, and a code page would then garble every accent."""
    text = data.decode("utf-8", "replace")
    if 0 < 2 * text.count("\ufffd") <= sum(not character.isascii() for character in text):
        _decode(path, data, "utf-8")


def read_document(path: Path, encoding: str | None = None) -> Document:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DocumentError(f"cannot read {path}: {error.strerror}") from error
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise DocumentError(f"{path} is {kind}; save it as plain text first")

    used = encoding or _detect(path, data)
    if not encoding and not used.startswith("utf"):
        _refuse_damaged_utf8(path, data)
    text = _decode(path, data, used).replace("\ufeff", "").removesuffix(_DOS_END)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if _CONTROL.search(text):
        raise _binary(path, text)
    text = text.strip()
    if not text:
        raise DocumentError(f"{path} is empty")
    return Document(text, None if encoding or used in _CERTAIN else used)
