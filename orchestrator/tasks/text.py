"""Turns a task file or a job file into text, in one pass and in chunks of bounded size.

A byte that does not fit the encoding is an error with its line. Nothing is guessed, replaced or dropped.
"""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from orchestrator.tasks.values import MAX_ROW_CHARS, TOO_LARGE, BadInput

CHUNK_BYTES = 1 << 16

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # begins with UTF-16's mark, so it is tried first
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_SET_ENCODING = (
    "Save the file as UTF-8, or name its encoding in tasks.encoding. For Excel's plain CSV, try "
    "`encoding: cp1252` (Western Europe and the Americas), or cp1250 (Central Europe), cp1251 (Cyrillic), "
    "cp1254 (Turkish), cp932 (Japanese) or gbk (Chinese). For UTF-16, try `encoding: utf-16`."
)


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    """The file's content, unpacked if it is gzipped, whatever its name."""
    with path.open("rb") as file:
        if not file.peek(2).startswith(b"\x1f\x8b"):
            yield file
            return
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                yield unpacked
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise BadInput(f"the gzip data is cut short or damaged ({error}). Copy the file again.") from None


def read_chunks(path: Path, encoding: str | None) -> Generator[str, None, None]:
    """The text of a task file, in chunks that are never empty."""
    with open_bytes(path) as file:
        yield from decode_chunks(file, encoding)


def read_text(path: Path, encoding: str | None) -> str:
    """A whole file, without the line end that editors add."""
    parts, size = [], 0
    for chunk in read_chunks(path, encoding):
        if (size := size + len(chunk)) > MAX_ROW_CHARS:
            raise BadInput(f"the text is longer than the limit of {MAX_ROW_CHARS:,} characters.")
        parts.append(chunk)
    return "".join(parts).removesuffix("\n")


def decode_chunks(file: io.BufferedIOBase, encoding: str | None = None) -> Iterator[str]:
    """Text is what its byte-order mark says, else `encoding`, else UTF-8. Every line end becomes "\\n"."""
    data = file.read(CHUNK_BYTES)
    mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
    encoding = _MARKS.get(mark, encoding or "utf-8")
    if codecs.lookup(encoding).name == "utf-16":  # this name leaves the byte order open
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    data, line = data.removeprefix(mark), 1
    while True:
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace")
            held_back = "\r" * (decoder.getstate()[1] & 1)
            raise BadInput(
                f"byte 0x{error.object[error.start]:02X} after {before[-20:]!r} is not valid {encoding}. "
                f"{_SET_ENCODING}",
                line + len(re.findall(r"\r\n?|\n", held_back + before)),
            ) from None
        except UnicodeError as error:
            raise BadInput(f"the file is not {encoding} ({error}). {_SET_ENCODING}", line) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise BadInput(f"there is a NUL byte, so this is not {encoding} text. {_SET_ENCODING}", line)
        line += text.count("\n")
        if text:
            yield text
        if not data:
            return
        data = file.read(CHUNK_BYTES)


def read_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Lines without their ends. Unlike `str.splitlines`, this leaves U+2028 and its kin alone."""
    return chain.from_iterable(_whole_lines(chunks))


def _whole_lines(chunks: Iterable[str]) -> Iterator[list[str]]:
    pending: list[str] = []
    size = count = 0
    for chunk in chunks:
        lines = chunk.split("\n")
        pending.append(lines[0])
        size += len(lines[0])
        if size > MAX_ROW_CHARS:
            raise BadInput(f"{TOO_LARGE}. Check that the file has one row a line.", count + 1)
        if len(lines) > 1:
            lines[0] = "".join(pending)
            pending = [lines.pop()]
            size = len(pending[0])
            count += len(lines)
            yield lines
    if size:
        yield ["".join(pending)]
