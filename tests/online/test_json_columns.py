"""The compiled reader of JSON gives what the careful one does."""

import json
from unittest import mock

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from deepgbm.model.data.schema import LIST, TEXT, Reading, Schema
from deepgbm.online.records.codecs.json_columns import JsonColumns, Plain
from deepgbm.online.records.events import EventDecoder
from support import mutations, records

SCHEMA = Schema(
    task="binary",
    label="label",
    classes=("0", "1"),
    numeric=("x", "user.age"),
    categorical=("città",),
    other={TEXT: ("note",), LIST: ("tags",)},
    max_tokens=8,
    ignored=("skip",),
    id="id",
    weight="w",
    reading=Reading(),
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from([0, 1, "1"])
VALUES = dict.fromkeys(("label", "x", "città", "note", "skip", "id", "w"), SCALARS)
VALUES |= {"tags": st.lists(SCALARS, max_size=3), "user": st.fixed_dictionaries({"age": SCALARS})}
EVENTS = st.builds(
    lambda event, escape, indent: json.dumps(event, ensure_ascii=escape, indent=indent).encode(),
    st.fixed_dictionaries({}, optional=VALUES),
    st.booleans(),
    st.sampled_from([None, 1]),
)
NUMBERS = (
    b"01 1. .5 - -0 1e 1e+2 1E-400 1e30 1e31 +1 0.000000000000000000001234 99999999999999999999 18446744073709551616.5"
)
ODD = [
    *(b'{"x": %s}' % number for number in NUMBERS.split()),
    *(b'{"x": 1%s' % end for end in (b"", b",}", b"}}", b"} ", b"}\0", b"} 1", b', "x": 2}', b', "user": {}}', b"},")),
    *(b'{"x": 1, "skip": %s}' % value for value in (b"tru", b"falsy", b"nul", b'"\\', b'"\\"}', b'"\t"', b"[]", b"{}")),
]


@settings(max_examples=300)
@given(st.lists(EVENTS | EVENTS.flatmap(mutations) | st.none(), max_size=5))
@example(ODD)
@example([b'{"x": 1, "skip": "\xff"}', b'{"x": 1, "tags": [1 2]}', b'{"x": 2}'])
def test_both_readers_agree(values):
    batch = records(*values)
    quick = EventDecoder(SCHEMA).decode(batch)
    with mock.patch.object(JsonColumns, "read", lambda _, own: Plain(np.zeros(len(own), bool), {})):
        careful = EventDecoder(SCHEMA).decode(batch)
    assert (quick.records, repr(quick.ids), quick.bad_labels.keys()) == (
        careful.records,
        repr(careful.ids),
        careful.bad_labels.keys(),
    )
    assert sorted((r.offset, why) for r, why in quick.unusable) == sorted(
        (r.offset, why) for r, why in careful.unusable
    )
    for name, array in careful.rows.state().items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(getattr(quick.rows, name), array, rtol=1e-15, err_msg=name)
        else:
            np.testing.assert_array_equal(getattr(quick.rows, name), array, name)


def test_the_usual_records_take_the_quick_way():
    usual = {"x": -1.5e-7, "user": {"age": 3}, "città": "Forlì", "tags": ["a]", 1], "note": 'a "b"', "skip": None}
    batch = records(json.dumps(usual, ensure_ascii=False).encode(), usual | {"other": 1}, {"x": True})
    assert JsonColumns(SCHEMA).read(batch).taken.tolist() == [True, False, True]
