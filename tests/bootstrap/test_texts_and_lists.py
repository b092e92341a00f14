"""Which columns are texts and lists, and what their values mean, in tables and in events."""

import json

import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap.settings import ColumnSettings, TableSettings
from deepgbm.bootstrap.tables.inference import infer_schema
from deepgbm.bootstrap.tables.source import read_table
from deepgbm.model import DeepGBMError
from deepgbm.model.data.schema import Schema
from deepgbm.online.records.codecs.json import encode_event
from deepgbm.online.records.events import EventDecoder
from deepgbm.stream.feed import events_of
from support import assert_same_arrays, posts, records, rows_of

SCHEMA = Schema(
    task="regression", label="label", numeric=("x",), other={"text": ("title",), "list": ("tags",)}, max_tokens=8
)
POSTS = posts(300).drop("id")


def inferred(source, **settings):
    table = read_table(source, TableSettings())
    return table, *infer_schema(table, ColumnSettings.among({"label": "label"} | settings))


def roles(column, **settings):
    _, schema, _ = inferred({"c": column, "x": range(len(column)), "label": np.arange(len(column)) % 2}, **settings)
    return [role for role, names in (schema.by_kind | {"ignored": schema.ignored}).items() if "c" in names]


def tokens(**fields):
    """Of an event, which a table of objects must agree with."""
    event = {"x": 1} | fields
    decoded = EventDecoder(SCHEMA).decode(records(event)).rows.tokens
    np.testing.assert_array_equal(rows_of([event], SCHEMA).tokens, decoded)
    return [token for token in decoded.ravel().tolist() if token]


def drawn(spell, size, lengths=(1, 6)):
    random = np.random.default_rng(0)
    return [spell(random.integers(size, size=random.integers(*lengths)).tolist()) for _ in range(400)]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (drawn(lambda ns: " ".join(f"слово{n}" for n in ns), 99, (3, 9)), ["text"]),
        (drawn(lambda ns: "".join(chr(0x4E00 + n) for n in ns), 99, (5, 9)), ["text"]),
        (drawn(lambda ns: "Well, w{} w{}, w{} w{}.".format(*ns), 99, (4, 5)), ["text"]),
        (drawn(lambda ns: "w{} w{}".format(*ns), 20, (2, 3)), ["categorical", "text"]),
        (drawn(lambda ns: "Town {}, Land {}".format(*ns), 3, (2, 3)), ["categorical"]),
        (drawn(lambda ns: "|".join(f"g{n}" for n in sorted(set(ns))), 4), ["categorical"]),
        (drawn(lambda ns: f"[{ns[0]}, {ns[0] + 1}]", 9), ["categorical"]),
        (drawn(lambda ns: f"{{{ns[0]:x}}}", 2**60), ["ignored"]),
        (drawn(lambda ns: ", ".join(f"two words{n}" for n in ns), 99), ["list"]),
        (drawn(str, 99), ["list"]),
        (drawn(list, 3), ["list"]),
        (drawn(lambda ns: [n + 0.5 for n in ns], 99), ["ignored"]),
        (drawn(lambda ns: [{"n": n} for n in ns], 99), ["ignored"]),
    ],
    ids=lambda value: str(value[0]),
)
def test_roles_follow_from_the_values(column, expected):
    assert roles(column) == expected


def test_flags_override_and_the_paper_reads_neither():
    titles, tags = POSTS["title"], POSTS["tags"]
    assert roles(["New York", "Leeds"] * 99, text="c") == ["text"]
    assert roles(["a|b", "b"] * 99, list="c") == roles(tags, text="c") == ["list"]
    assert roles(titles, categorical="c") == ["categorical"]
    assert roles(titles, preset="paper") == roles(tags, preset="paper") == ["ignored"]
    assert roles(titles, preset="paper", text="c") == ["text"]
    with pytest.raises(DeepGBMError, match="both --list and --text"):
        roles(titles, text="c", list="c")


def test_the_room_for_tokens_follows_the_table_up_to_a_limit():
    def room(words, **settings):
        return inferred(POSTS.with_columns(title=pl.col("title") + " word" * words), **settings)[1].max_tokens

    assert [room(0), room(100), room(5000), room(5000, max_tokens=7)] == [32, 160, 512, 7]


@pytest.mark.parametrize(
    "spell",
    [
        json.dumps,
        str,
        lambda tags: str(np.array(tags)),
        lambda tags: f"[{', '.join(tags)}]",
        lambda tags: "{" + ",".join(f'"{tag}"' for tag in tags) + "}",
        *(separator.join for separator in ("|", ";", ",", ", ")),
        None,
    ],
    ids=["json", "python", "numpy", "spark", "postgresql", "bar", "semicolon", "comma", "spaced", "json lines"],
)
def test_a_file_and_its_events_read_as_the_typed_table(tmp_path, spell):
    path = tmp_path / ("t.csv" if spell else "t.jsonl")
    if spell:
        POSTS.with_columns(tags=pl.Series(map(spell, POSTS["tags"].to_list()))).write_csv(path)
    else:
        POSTS.write_ndjson(path)
    (table, schema, _), (typed, typed_schema, _) = inferred(path), inferred(POSTS)
    assert schema == typed_schema and schema.other == {"text": ("title",), "list": ("tags",)}
    fed = EventDecoder(schema).decode(records(*map(encode_event, events_of(table)))).rows
    for rows in (table.rows(schema), fed):
        assert_same_arrays(rows.state(), typed.rows(schema).state())


def test_a_key_that_holds_a_list_in_one_file_only(tmp_path):
    (tmp_path / "1.jsonl").write_text('{"x": 1, "tags": "a"}\n{"x": 1, "tags": null}')
    (tmp_path / "2.jsonl").write_text('{"x": 1, "tags": ["a"]}')
    assert rows_of(tmp_path, SCHEMA).tokens[:, 1, 0].tolist() == [*tokens(tags=["a"]), 0, *tokens(tags=["a"])]


@pytest.mark.parametrize(
    ("field", "value", "same", "count"),
    [
        ("title", "Große  CAFÉ,\nｆｉｎｅ.", "grosse cafe\u0301 fine", 3),  # noqa: RUF001
        ("title", "好吃!👍", "好 吃 ! 👍", 4),
        ("title", "नमस्ते दुनिया", " नमस्ते, दुनिया", 2),
        ("title", 7.0, "7", 1),
        ("title", "half \ud800 pair", "half pair", 2),
        pytest.param("title", "a b c d e f g h " + "i " * 200_000, "a b c d e f g h", 8, id="long text"),
        pytest.param("title", "a" * 400_000, "a" * 256, 1, id="long word"),
        ("tags", ["b", 7, "a ", None, "", True], ["7", "a", "true", "b"], 4),
        ("tags", "['it\\'s, \"so\"', None, 'a\\xa0b']", ['it\'s, "so"', "a\xa0b"], 2),
        ("tags", "[ 1 22  3]", [1, 22, 3], 3),
        ("tags", "a, b|c", ["a, b", "c"], 2),
        ("tags", 7, [7.0], 1),
        ("tags", ["a", "b", "a"], "a|a|b", 3),
        pytest.param("tags", list(range(50_000)), list(range(8)), 8, id="long list"),
        pytest.param("tags", "[" * 200_000 + "]" * 200_000, ["[" * 199_999 + "]" * 199_999], 1, id="deep text"),
        *((field, nothing, None, 0) for field in ("title", "tags") for nothing in ("", " ", "NULL", float("nan"))),
        *(("tags", nothing, None, 0) for nothing in ([], [None], "[]", "{}")),
    ],
    ids=ascii,
)
def test_values_that_mean_the_same(field, value, same, count):
    assert tokens(**{field: value}) == tokens(**{field: same})
    assert len(tokens(**{field: value})) == count


def test_words_keep_their_order_and_items_their_case():
    assert tokens(title="not good") == tokens(title="good not")[::-1] != tokens(title="good not")
    assert tokens(tags=["A"]) != tokens(tags=["a"])


def test_python_collections_are_lists():
    given = [{"x": 1, "tags": tags} for tags in (("a", "b"), {"a", "b"}, np.array(["a", "b"]))]
    assert rows_of(given, SCHEMA).tokens[:, 1, :2].tolist() == [tokens(tags=["a", "b"])] * 3


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        ({"title": ["a"]}, "'title' is not a single value: a list"),
        ({"tags": '{"a": 1}'}, "'tags' is not a list: an object"),
        ({"tags": ["a", ["b"]]}, "'tags' has an item that is not a single value: a list"),
        ({"tags": [{"a": 1}]}, "'tags' has an item that is not a single value: an object"),
    ],
)
def test_a_wrong_type_costs_its_event_and_is_named_in_a_table(wrong, reason):
    good = {"x": 1, "title": "a", "tags": ["b"]}
    events = EventDecoder(SCHEMA).decode(records(good, good | wrong, good | {"tags": {"a": 1}}, good))
    reasons = {record.offset: why for record, why in events.unusable}
    assert reasons == {1: f"field {reason}", 2: "field 'tags' is not a list: an object"}
    np.testing.assert_array_equal(events.rows.tokens, rows_of([good, good], SCHEMA).tokens)
    with pytest.raises(DeepGBMError, match=f"row 2 of the table: field {reason}"):
        rows_of([good, good | wrong], SCHEMA)
