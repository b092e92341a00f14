"""A log's segments: writing the new records, keeping the segments few and dense, and naming them in a manifest.

A log is a list of chunks of records, each in memory or in a segment file, and a bitmap of the records that are alive.
Neighbouring chunks can be merged if their records have the same form, that is the same columns.

A segment is an immutable file, which the saved versions of a model share, and a manifest is the file that lists one
version's. Records have rising serial numbers, and are alive until they are dropped. `words` are packed records:
[records, width] of 64 bits each, of which the first is a checksum.
"""

import itertools
import tempfile
from collections.abc import Callable, Collection, Iterable

import numpy as np

from ..model.arrays import Array
from ..model.errors import DeepGBMError
from .chunks import Chunk, FileChunk, Form, MemoryChunk, checks, serials_of
from .contents import LogContents, LogSegment
from .folders import Folder
from .log import Alive, LogRecords, SavedLog
from .version import Logs

# Merging more keeps the files few, and copies records more often.
_SMALL_BYTES = 2**21  # a segment below this size is merged with its neighbours
_MOST_SMALL = 16  # once there are this many in a row
_LARGE_BYTES = 2**26  # about the most that is merged at once, since that is done in memory
_SPARSE = 8  # a segment with under one record in this many alive is written anew, without the others


def write_log(saved: SavedLog, folder: Folder, create: Callable[[bytes], str]) -> SavedLog:
    """The same log with every chunk in a segment. `create` writes one, and returns its name."""
    chunks = []
    files = []
    for chunk in saved.chunks:
        alive_count = len(saved.alive.within(chunk.first, chunk.last))
        if alive_count:
            chunks.append(chunk)
            if isinstance(chunk, FileChunk):
                files.append((chunk, alive_count))
    to_rewrite = _to_tidy(files)

    def fate(chunk: Chunk) -> tuple[bool, Form]:
        needs_writing = chunk in to_rewrite or not isinstance(chunk, FileChunk)
        return needs_writing, chunk.form

    written: list[Chunk] = []
    for (needs_writing, form), neighbours in itertools.groupby(chunks, fate):
        for run in _runs(list(neighbours)):
            if needs_writing:
                written.append(_merged(run, form, saved.alive, folder, create))
            else:
                written += run
    return SavedLog(written, saved.alive)


def _runs(chunks: list[Chunk]) -> Iterable[list[Chunk]]:
    """Cut `chunks` into runs of about `_LARGE_BYTES`, each of which can be merged in memory."""
    runs: dict[int, list[Chunk]] = {}
    start = 0
    for chunk in chunks:
        runs.setdefault(start // _LARGE_BYTES, []).append(chunk)
        start += _bytes(chunk)
    return runs.values()


def spilled(logs: Logs, spared: Collection[Chunk]) -> list[tuple[MemoryChunk, Array, Array]]:
    """Copy the live records of the chunks that no segment holds to temporary files, but for the `spared` chunks.

    Returns each such chunk with its new words and serial numbers, for the caller to put in.
    """
    moves = []
    for saved in logs.values():
        for chunk in saved.chunks:
            if not isinstance(chunk, MemoryChunk) or chunk in spared or not len(chunk.serials):
                continue
            serials = saved.alive.within(chunk.first, chunk.last)
            mostly_dropped = 2 * len(serials) < len(chunk.serials)
            if _is_in_memory(chunk) or mostly_dropped:
                words = chunk.words[chunk.serials.searchsorted(serials)]
                moves.append((chunk, on_disk(words), serials))
    return moves


def tidied(saved: SavedLog) -> SavedLog:
    """A log that no version holds, with its records in few chunks, and the large ones in temporary files."""
    chunks: list[Chunk] = []
    for (is_small, form), neighbours in itertools.groupby(saved.chunks, lambda chunk: (_is_small(chunk), chunk.form)):
        row = list(neighbours)
        for run in _runs(row) if is_small else ([chunk] for chunk in row):
            alive_count = len(saved.alive.within(run[0].first, run[-1].last))
            is_sparse = 0 < alive_count * _SPARSE < run[0].count
            if is_small or is_sparse or _is_in_memory(run[0]):
                words = live_words(run, form, saved.alive)
                if len(words):
                    chunks.append(chunk_of(form, words))
            elif alive_count:
                chunks += run
    return SavedLog(chunks, saved.alive)


def chunk_of(form: Form, words: Array) -> MemoryChunk:
    """A chunk of these records, which are in a temporary file unless they are few."""
    return MemoryChunk(form, words if words.nbytes < _SMALL_BYTES else on_disk(words), serials_of(words))


def without_records(saved: SavedLog, is_erased: Callable[[LogRecords], Array]) -> tuple[SavedLog, Array]:
    """The log without the records that `is_erased` marks, and the serial numbers of those that were alive.

    A segment also holds dropped records. One with any erased record is copied to a temporary file, to be written anew.
    """
    alive = Alive(saved.alive.state())
    chunks: list[Chunk] = []
    erased = [np.zeros(0, np.int64)]
    for chunk in saved.chunks:
        found = [np.zeros(0, np.int64)]
        for words, intact in chunk.pieces():
            records = LogRecords(chunk.form.origin, serials_of(words[intact]), chunk.form.unpack(words[intact]))
            found.append(records.serials[is_erased(records)])
        serials = np.concatenate(found)
        if not len(serials):
            chunks.append(chunk)
            continue
        erased.append(serials[alive.has(serials)])
        alive.remove(erased[-1])
        words = live_words([chunk], chunk.form, alive)
        if len(words):
            chunks.append(MemoryChunk(chunk.form, on_disk(words), serials_of(words)))
    return SavedLog(chunks, alive), np.concatenate(erased)


def on_disk(words: Array) -> Array:
    """A read-only copy of `words` that is mapped from a temporary file."""
    if not len(words):
        return np.zeros(words.shape, words.dtype)
    try:
        with tempfile.TemporaryFile() as file:
            words.tofile(file)
            return np.memmap(file, words.dtype, "r", shape=words.shape)
    except OSError as error:
        raise DeepGBMError(f"TMPDIR does not take the waiting events: {error}") from None


def _to_tidy(files: list[tuple[Chunk, int]]) -> list[Chunk]:
    """The segments that this version writes anew: a row of small ones, or else one that is sparse.

    `files` are the segments, each with its count of live records. Without tidying, a wait of weeks would name a
    segment for every minute.
    """
    segments = [chunk for chunk, _ in files]
    for (small, _), neighbours in itertools.groupby(segments, lambda chunk: (_is_small(chunk), chunk.form)):
        row = list(neighbours)
        if small and len(row) >= _MOST_SMALL:
            # One that is large beside those after it stays, so that a record is not copied again and again.
            while len(row) > 2 and _bytes(row[0]) > sum(map(_bytes, row[1:])) / 2:
                del row[0]
            return row
    for chunk, alive_count in files:
        if alive_count * _SPARSE < chunk.count and not _is_small(chunk):
            return [chunk]
    return []


def _is_in_memory(chunk: Chunk) -> bool:
    return isinstance(chunk, MemoryChunk) and not isinstance(chunk.words, np.memmap)


def _is_small(chunk: Chunk) -> bool:
    return _bytes(chunk) < _SMALL_BYTES


def _bytes(chunk: Chunk) -> int:
    return 8 * chunk.form.width * chunk.count


def live_words(run: list[Chunk], form: Form, alive: Alive) -> Array:
    """A copy of the live and intact records of the chunks in `run`."""
    pieces = [np.zeros((0, form.width), np.uint64)]
    for chunk in run:
        pieces += live_pieces(chunk, alive)
    return np.concatenate(pieces)


def live_pieces(chunk: Chunk, alive: Alive) -> Iterable[Array]:
    """Copies of a chunk's live and intact records, a piece at a time."""
    for words, intact in chunk.pieces():
        yield words[intact & alive.has(serials_of(words))]


def _merged(run: list[Chunk], form: Form, alive: Alive, folder: Folder, create: Callable[[bytes], str]) -> FileChunk:
    """Write the live and intact records of the chunks in `run` as one segment."""
    words = live_words(run, form, alive)
    words[:, 0] = checks(words)
    data = words.tobytes()
    # It spans the whole run, so that a record which could not be copied is still missed.
    merged = FileChunk(folder, create(data), form, len(words), run[0].first, run[-1].last)
    merged.serials = serials_of(words)
    merged.open(data)
    return merged


def describe_log(written: SavedLog) -> LogContents:
    """A written log's segments, as a manifest names them."""
    files = [chunk for chunk in written.chunks if isinstance(chunk, FileChunk)]
    forms = list(dict.fromkeys(chunk.form for chunk in files))
    segments = [LogSegment(file.name, forms.index(file.form), file.count, file.first, file.last) for file in files]
    return LogContents([form.to_text() for form in forms], segments)


def open_log(contents: LogContents, alive: Alive, folder: Folder) -> SavedLog:
    """The log that a manifest names. Nothing is read yet."""
    forms = [Form.from_text(text) for text in contents.forms]
    chunks: list[Chunk] = [
        FileChunk(folder, segment.name, forms[segment.form], segment.count, segment.first, segment.last)
        for segment in contents.segments
    ]
    return SavedLog(chunks, alive)
