"""A log's segments: writing the new records, keeping the segments few and dense, and naming them in a manifest."""

import itertools
import tempfile
from collections.abc import Callable, Collection, Iterator

import numpy as np

from ..model.arrays import Array
from .chunks import Chunk, FileChunk, Form, MemoryChunk, checks, serials_of
from .contents import LogContents, LogSegment
from .folders import Folder
from .log import Alive, SavedLog
from .version import Logs

_SMALL_BYTES = 2**21
_LARGE_BYTES = 2**26
_MOST_SMALL = 16  # in a row
_SPARSE = 8  # a segment with under one record in this many alive is written anew, without the others


def write_log(saved: SavedLog, folder: Folder, create: Callable[[bytes], str]) -> SavedLog:
    """The same log with every chunk in a segment. `create` writes one, and returns its name."""
    counted = [(chunk, len(saved.alive.within(chunk.first, chunk.last))) for chunk in saved.chunks]
    counted = [(chunk, alive) for chunk, alive in counted if alive]
    tidied = _to_tidy([pair for pair in counted if isinstance(pair[0], FileChunk)])

    def fate(chunk: Chunk) -> tuple[bool, Form]:
        return chunk in tidied or not isinstance(chunk, FileChunk), chunk.form

    chunks: list[Chunk] = []
    for (anew, form), group in itertools.groupby((chunk for chunk, _ in counted), fate):
        for run in _runs(list(group)):
            chunks += _merged(run, form, saved.alive, folder, create) if anew else run
    return SavedLog(chunks, saved.alive)


def _runs(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    """Each is merged in memory, so it must stay small after a long time without a version."""
    starts = itertools.accumulate(map(_bytes, chunks), initial=0)
    for _, run in itertools.groupby(zip(chunks, starts, strict=False), lambda pair: pair[1] // _LARGE_BYTES):
        yield [chunk for chunk, _ in run]


def spilled(logs: Logs, spared: Collection[Chunk]) -> list[tuple[MemoryChunk, Array, Array]]:
    """For the chunks that no segment holds: their live records in a temporary file, and the serial numbers of those."""
    moves = []
    for saved in logs.values():
        for chunk in saved.chunks:
            if isinstance(chunk, MemoryChunk) and chunk not in spared and len(chunk.serials):
                serials = saved.alive.within(chunk.first, chunk.last)
                if not isinstance(chunk.words, np.memmap) or 2 * len(serials) < len(chunk.serials):
                    moves.append((chunk, _on_disk(chunk.words[chunk.serials.searchsorted(serials)]), serials))
    return moves


def _on_disk(words: Array) -> Array:
    if not len(words):
        return np.zeros(words.shape, words.dtype)
    with tempfile.TemporaryFile() as file:
        words.tofile(file)
        return np.memmap(file, words.dtype, "r", shape=words.shape)


def _to_tidy(files: list[tuple[Chunk, int]]) -> list[Chunk]:
    """A little for each version. Without it, a wait of weeks would name a segment for every minute."""
    for (small, _), run in itertools.groupby((c for c, _ in files), lambda c: (_bytes(c) < _SMALL_BYTES, c.form)):
        if small and len(chunks := list(run)) >= _MOST_SMALL:
            # One that outweighs all after it stays, so that a record is not copied again and again.
            while len(chunks) > 2 and _bytes(chunks[0]) > sum(map(_bytes, chunks[1:])) / 2:
                del chunks[0]
            return chunks
    return [chunk for chunk, alive in files if alive * _SPARSE < chunk.count and _bytes(chunk) >= _SMALL_BYTES][:1]


def _bytes(chunk: Chunk) -> int:
    return 8 * chunk.form.width * chunk.count


def _merged(run: list[Chunk], form: Form, alive: Alive, folder: Folder, create: Callable[[bytes], str]) -> list[Chunk]:
    pieces = [words[intact & alive.has(serials_of(words))] for chunk in run for words, intact in chunk.pieces()]
    words = np.concatenate([np.zeros((0, form.width), np.uint64), *pieces])
    words[:, 0] = checks(words)
    data = words.tobytes()
    # It spans the whole run, so that a record which could not be copied is still missed.
    chunk = FileChunk(folder, create(data), form, len(words), run[0].first, run[-1].last)
    chunk.serials = serials_of(words)
    chunk.open(data)
    return [chunk]


def describe_log(written: SavedLog) -> LogContents:
    files = [chunk for chunk in written.chunks if isinstance(chunk, FileChunk)]
    forms = list(dict.fromkeys(chunk.form for chunk in files))
    segments = [LogSegment(c.name, forms.index(c.form), c.count, c.first, c.last) for c in files]
    return LogContents([form.to_text() for form in forms], segments)


def open_log(contents: LogContents, alive: Alive, folder: Folder) -> SavedLog:
    """It reads nothing yet."""
    forms = [Form.from_text(text) for text in contents.forms]
    return SavedLog(
        [FileChunk(folder, s.name, forms[s.form], s.count, s.first, s.last) for s in contents.segments], alive
    )
