"""Turns a file into text, in one pass and in bounded pieces, with every kind of line end as "\\n".

A byte that does not fit the encoding is an error with its line; nothing is replaced or dropped.
"""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.tasks.values import MAX_ROW_CHARS, TOO_LARGE, BadInput

CHUNK_BYTES = 1 << 16

_BOMS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # begins with UTF-16's mark, so it is tried first
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_HIGH_BYTE = re.compile(rb"[\x80-\xff]")
# Western text has accents between ASCII letters. Other scripts come in runs, or in Shift JIS as kana pairs.
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4,}|(?:[\x82\x83].){2,}")
# The accents of Mac Roman and DOS would come out as capitals and symbols inside a word, as in "cafŽ".
_OTHER_CODE_PAGE = re.compile(rb"[a-z][\x82\x83\x88\x8a\x8e\x9f]")
_SAVE_AS_UTF8 = "Save the file as UTF-8, or set tasks.encoding (such as cp1252, mac_roman, cp1251 or gbk)."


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
    """The text in pieces, none of them empty."""
    with open_bytes(path) as file:
        data = _read(file)
        bom, encoding = _encoding_of(data, encoding)
        decoder = _Decoder(encoding)
        data = data[len(bom) :]
        while True:
            if text := decoder.decode(data):
                yield text
            if not data:
                return
            data = _read(file)


def read_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Lines without their ends. Unlike `str.splitlines`, this leaves U+2028 and its kin alone."""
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
            yield from lines
    if size:
        yield "".join(pending)


def _read(file: io.BufferedIOBase) -> bytes:
    data = file.read(CHUNK_BYTES)
    # The encoding is judged a piece at a time, so a piece should not end inside a letter.
    return data if data[-1:].isascii() else data + file.readline(CHUNK_BYTES)


def _encoding_of(head: bytes, configured: str | None) -> tuple[bytes, str | None]:
    for bom, encoding in _BOMS:
        if head.startswith(bom):
            return bom, encoding
    if configured and codecs.lookup(configured).name != "utf-16":
        return b"", configured
    # Separators and line ends are ASCII in any language, and in UTF-16 half of their bytes are zero.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if configured or (b"\0" in head[:200] and max(even, odd) > 1 + len(head) // 100):
        return b"", "utf-16-le" if odd > even else "utf-16-be"
    return b"", None


class _Decoder:
    """Without an encoding, the first piece that is not ASCII decides between UTF-8 and Windows-1252."""

    def __init__(self, encoding: str | None) -> None:
        self._encoding = encoding
        self._decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self._line = 1
        self._not_utf8: BadInput | None = None
        """Held back for as long as Windows-1252 explains the whole file."""

    def decode(self, data: bytes) -> str:
        if self._encoding is None and not data.isascii():
            self._choose(data)
        if self._not_utf8 and _UTF8_LETTER.search(data):
            raise self._not_utf8
        try:
            text = self._newlines.decode(self._decoder.decode(data, not data), not data)
        except UnicodeDecodeError as error:
            raise self._bad_byte(error, self._encoding or "utf-8") from None
        except UnicodeError as error:
            raise BadInput(f"the file is not {self._encoding} ({error}). {_SAVE_AS_UTF8}") from None
        if "\0" in text:
            raise BadInput(
                "there is a NUL byte, so this is not a text file or it is damaged. "
                "Save the tasks as JSON Lines or CSV in UTF-8.",
                self._line + text.count("\n", 0, text.index("\0")),
            )
        self._line += text.count("\n")
        return text

    def _choose(self, data: bytes) -> None:
        self._encoding = "utf-8"
        try:
            # Only a piece that `_read` extended to the full can end inside a letter.
            codecs.utf_8_decode(data, "strict", len(data) < 2 * CHUNK_BYTES)
        except UnicodeDecodeError as error:
            self._not_utf8 = self._bad_byte(error, "utf-8")
            in_runs = sum(map(len, _OTHER_SCRIPT.findall(data)))
            if 2 * in_runs > len(_HIGH_BYTE.findall(data)) or _OTHER_CODE_PAGE.search(data):
                raise self._not_utf8 from None
            self._encoding = "cp1252"
            self._decoder = codecs.getincrementaldecoder("cp1252")()

    def _bad_byte(self, error: UnicodeDecodeError, encoding: str) -> BadInput:
        before = error.object[: error.start].decode(encoding, "replace")
        held_back = "\r" * (self._newlines.getstate()[1] & 1)
        return BadInput(
            f"byte 0x{error.object[error.start]:02X} after {before[-20:]!r} is not valid {encoding}. "
            f"Either it is damage to correct, or the encoding is another. {_SAVE_AS_UTF8}",
            self._line + len(re.findall(r"\r\n?|\n", held_back + before)),
        )
