"""Predictions as JSON. The usual ones are written column by column, with no Python object for each message."""

from collections.abc import Sequence

import msgspec
import numpy as np

from ....model.arrays import Array
from ....model.compiled import compiled
from ..answers import Answers, Prediction
from ..byte_column import ByteColumn, copy_bytes
from ..record_batch import OFFSET, PARTITION, RecordBatch
from .spelling import spell_whole

_ENCODER = msgspec.json.Encoder()
_FEWEST_FOR_COLUMNS = 32  # predictions; fewer are written sooner one by one
_MAX_WHOLE_BYTES = 20  # an int64 with its sign
_NEWLINE = ord("\n")
_BEFORE_ID = np.frombuffer(b'{"id":', np.uint8)
_BEFORE_PREDICTION = np.frombuffer(b',"prediction":', np.uint8)
_BEFORE_OFFSET = np.frombuffer(b',"offset":', np.uint8)
_ENDING = np.frombuffer(b"}}", np.uint8)
_FIXED_BYTES = len(_BEFORE_ID) + len(_BEFORE_PREDICTION) + len(_BEFORE_OFFSET) + len(_ENDING)


def encode_predictions(answers: Answers) -> Sequence[bytes | None]:
    """A JSON message for each of the predictions."""
    try:
        return _by_columns(answers) or list(map(_ENCODER.encode, answers.messages()))
    except UnicodeEncodeError:  # JSON lets an id hold half a surrogate pair, and UTF-8 does not
        return [_ENCODER.encode(_with_escaped_id(prediction)) for prediction in answers.messages()]


def id_text(message: Prediction) -> str | None:
    """The message's id as text, for a format in which a field has one type."""
    return None if message.id is None else str(_with_escaped_id(message).id)


def _with_escaped_id(message: Prediction) -> Prediction:
    """Replace what UTF-8 cannot hold in the message's id by backslash escapes, in place."""
    if isinstance(message.id, str):
        message.id = message.id.encode(errors="backslashreplace").decode()
    return message


def _by_columns(answers: Answers) -> ByteColumn | None:
    """The messages, written by a compiled loop. None unless they are many, of one topic, and each a single number."""
    records = answers.records
    if answers.decisions or answers.schema.task == "multiclass":
        return None
    if not isinstance(records, RecordBatch) or len(records) < _FEWEST_FOR_COLUMNS:
        return None
    topics = set(records.topics.tolist())
    if len(topics) > 1:
        return None
    topic = _ENCODER.encode(topics.pop()).decode()
    before_partition = f',"model_version":{answers.version},"source":{{"topic":{topic},"partition":'
    data, starts, sizes = _spell_messages(
        np.frombuffer(_ENCODER.encode_lines(answers.ids), np.uint8),
        np.frombuffer(_ENCODER.encode_lines(answers.predictions[:, 0].tolist()), np.uint8),
        np.frombuffer(before_partition.encode(), np.uint8),
        np.ascontiguousarray(records.fields),
    )
    return ByteColumn(data, starts, sizes)


def compile_now() -> None:
    """Compile the loop that writes the messages now, rather than while an event waits."""
    no_bytes = np.frombuffer(b"", np.uint8)
    _spell_messages(no_bytes, no_bytes, no_bytes, np.zeros((0, 2), np.int64))


@compiled(allocates=False)
def _append(text: Array, data: Array, end: int) -> int:
    """Copy all of `text` to `end` in `data`. Returns the new end."""
    return copy_bytes(text, np.int64(0), len(text), data, end)


@compiled(allocates=False)
def _append_line(lines: Array, start: int, data: Array, end: int) -> tuple[int, int]:
    """Copy the line at `start`, without its break, to `end` in `data`. Returns the places after both."""
    while lines[np.uint64(start)] != _NEWLINE:
        data[np.uint64(end)] = lines[np.uint64(start)]
        start += 1
        end += 1
    return start + 1, end


@compiled(nogil=True)
def _spell_messages(
    ids: Array, predictions: Array, before_partition: Array, fields: Array
) -> tuple[Array, Array, Array]:
    """Write a message for each row of a `RecordBatch`'s `fields`. Returns their bytes, and each one's start and size.

    `ids` and `predictions` are JSON with a line for each message. `before_partition` has the version and the topic.
    """
    count = len(fields)
    other_bytes = _FIXED_BYTES + len(before_partition) + 2 * _MAX_WHOLE_BYTES  # of each message, at most
    data = np.empty(len(ids) + len(predictions) + count * other_bytes, np.uint8)
    starts = np.empty(count, np.int64)
    sizes = np.empty(count, np.int64)
    end = np.int64(0)
    next_id = np.int64(0)
    next_prediction = np.int64(0)
    for record in range(count):
        starts[record] = end
        end = _append(_BEFORE_ID, data, end)
        next_id, end = _append_line(ids, next_id, data, end)
        end = _append(_BEFORE_PREDICTION, data, end)
        next_prediction, end = _append_line(predictions, next_prediction, data, end)
        end = _append(before_partition, data, end)
        end = spell_whole(data, end, fields[record, PARTITION])
        end = _append(_BEFORE_OFFSET, data, end)
        end = spell_whole(data, end, fields[record, OFFSET])
        end = _append(_ENDING, data, end)
        sizes[record] = end - starts[record]
    return data, starts, sizes
