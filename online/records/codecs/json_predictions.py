"""Predictions as JSON. The usual ones are written column by column, with no Python object for each message."""

from collections.abc import Sequence

import msgspec
import numpy as np

from ....model.arrays import Array
from ....model.compiled import compiled
from ..answers import Answers, Prediction
from ..byte_column import ByteColumn, copy_bytes
from ..record_batch import OFFSET, PARTITION, RecordBatch
from .cells import laid_out, spell_whole

_ENCODER = msgspec.json.Encoder()
_FEWEST = 32  # for which that is quicker
_NEWLINE, _WHOLE_BYTES = ord("\n"), 20


def encode_predictions(answers: Answers) -> Sequence[bytes | None]:
    try:
        return _by_columns(answers) or list(map(_ENCODER.encode, answers.messages()))
    except UnicodeEncodeError:  # JSON lets an id hold half a surrogate pair, and UTF-8 does not
        return [_ENCODER.encode(_with_escaped_id(prediction)) for prediction in answers.messages()]


def id_text(message: Prediction) -> str | None:
    """For a format in which a field has one type."""
    return None if message.id is None else str(_with_escaped_id(message).id)


def _with_escaped_id(message: Prediction) -> Prediction:
    if isinstance(message.id, str):
        message.id = message.id.encode(errors="backslashreplace").decode()
    return message


def _by_columns(answers: Answers) -> ByteColumn | None:
    records = answers.records
    plain = not answers.decisions and answers.schema.task != "multiclass"
    if not (plain and isinstance(records, RecordBatch) and len(records) >= _FEWEST):
        return None
    if len(topics := set(records.topics.tolist())) > 1:
        return None
    source = f',"model_version":{answers.version},"source":{{"topic":{_ENCODER.encode(*topics).decode()},"partition":'
    fixed = laid_out(['{"id":', ',"prediction":', source, ',"offset":', "}}"])
    columns = (
        np.frombuffer(_ENCODER.encode_lines(own), np.uint8) for own in (answers.ids, answers.predictions[:, 0].tolist())
    )
    return ByteColumn(*_spell(*fixed, *columns, np.ascontiguousarray(records.fields)))


def compile_now() -> None:
    """Rather than while an event waits."""
    none = np.frombuffer(b"", np.uint8)
    _spell(*laid_out([""]), none, none, np.zeros((0, 2), np.int64))


@compiled(allocates=False)
def _copy_line(lines: Array, start: int, data: Array, end: int) -> tuple[int, int]:
    while lines[np.uint64(start)] != _NEWLINE:
        data[np.uint64(end)], start, end = lines[np.uint64(start)], start + 1, end + 1
    return start + 1, end


@compiled(nogil=True)
def _spell(fixed: Array, edges: Array, ids: Array, predictions: Array, fields: Array) -> tuple[Array, Array, Array]:
    """`edges` cut `fixed` into the texts around the four values. `ids` and `predictions` have a line for each."""
    count = len(fields)
    data = np.empty(len(ids) + len(predictions) + count * (len(fixed) + 2 * _WHOLE_BYTES), np.uint8)
    starts, sizes = np.empty(count, np.int64), np.empty(count, np.int64)
    end = next_id = next_prediction = np.int64(0)
    for record in range(count):
        starts[record] = end
        for piece in range(len(edges) - 1):
            end = copy_bytes(fixed, edges[piece], edges[piece + 1] - edges[piece], data, end)
            if piece == 0:
                next_id, end = _copy_line(ids, next_id, data, end)
            elif piece == 1:
                next_prediction, end = _copy_line(predictions, next_prediction, data, end)
            elif piece < 4:
                end = spell_whole(data, end, fields[record, PARTITION if piece == 2 else OFFSET])
        sizes[record] = end - starts[record]
    return data, starts, sizes
