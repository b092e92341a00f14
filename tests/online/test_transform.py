"""Envelopes, mixed topics and computed columns."""

import base64
import json

import pytest

from deepgbm.model import DeepGBMError
from deepgbm.model.data.expressions import Expression
from deepgbm.online.learning_session import LearningOptions, LearningSession
from deepgbm.online.records.router import InputSettings
from deepgbm.stream.messages import predictions
from support import Record, counts, joined, records

ROW = {"id": "a", "x": 1.5, "y": 0, "city": "c2"}


def taken(snapshot, *values, labels=None, **settings):
    session = LearningSession(snapshot, LearningOptions(inputs=InputSettings.of("events", labels, settings)))
    answers = session.take(records(*values), 0)
    session.flush()
    return answers, counts(session.outcomes)


@pytest.mark.parametrize(
    ("sql", "fields", "result"),
    [
        ("a > 100", {"a": "3.5"}, 0),
        ("a = '7' and b in (1, 2)", {"a": 7.0, "b": "2"}, 1),
        ("a / b", {"a": 1, "b": 2}, 0.5),
        ("a / b", {"a": 1, "b": 0}, None),
        ("a = true and not b", {"a": "t", "b": "no"}, 1),
        ("CASE WHEN a.b IS NULL THEN 'none' ELSE lower(a.b) END", {"a.b": "X"}, "x"),
        ('cast("my col" as double) * 2', {"my col": "2.5"}, 5),
        ("a like 'X%' or a ilike 'y%'", {"a": "xy"}, 0),
        ("epoch(a) - epoch(b) > 60", {"a": "2024-03-01T10:02:00Z", "b": "2024-03-01 10:00:00 UTC"}, 1),
        ("coalesce(a, b) || '-' || c", {"b": "007", "c": 1}, "007-1"),
        ("a > b", {"a": "9.5", "b": 10}, 0),
        ("a = b and a in (b, c) and a between b and c", {"a": "7", "b": 7, "c": 10}, 1),
        ("a is distinct from b", {"a": "7", "b": 7.0}, 0),
        ("a = b and a = 'true' and a = '1'", {"a": True, "b": "true"}, 1),
        ("case a when 1 then 'one' when b then 'other' end", {"a": "1", "b": 2}, "one"),
        ("nullif(a, b)", {"a": "7", "b": 7}, None),
        ("greatest(a, b)", {"a": "9.5", "b": 10}, 10),
        ("coalesce(a, b) > 10", {"b": "9.5"}, 0),
        ("length(a) + len(b) + length(c) + length(lower(c))", {"a": [], "b": [10, 20], "c": "[é]"}, 8),
        ("a % 1", {"a": 5.5}, 0.5),
        ("a % 3 || ' ' || a // 2", {"a": -7}, "-1 -3"),
        ("a // 2", {"a": 7.5}, 3.75),
        ("unixepoch(a)", {"a": "now"}, None),
        ("lower(a) = 'true' and coalesce(a, 'x') = 'true'", {"a": True}, 1),
        ("a.b.c.d.e.f + 1", {"a.b.c.d.e.f": 1}, 2),
        ("cast(a as integer)", {"a": "2.7"}, 3),
        ("cast(a as decimal(5, 1))", {"a": 2.26}, 2.3),
        ("round(a, -1) + round(b)", {"a": 25, "b": 2.5}, 33),
        ("cast(a as varchar) || a || true", {"a": False}, "falsefalsetrue"),
        ("a ilike 'é%' and upper(a) = 'ÉTÉ'", {"a": "Été"}, 1),
        ("case when b = 'n' then a + 1 else 0 end", {"a": "many", "b": "t"}, 0),
        ("a = 'now' and date(b) = '2024-03-01'", {"a": "now", "b": "2024-03-01 10:00:00"}, 1),
    ],
)
def test_a_value_is_read_as_what_it_meets(sql, fields, result):
    expression = Expression("--derive", sql)
    assert expression([fields.get(".".join(path)) for path in expression.paths]) == result


@pytest.mark.parametrize(
    "sql",
    [
        "a =",
        "nonsense(a)",
        "sum(a)",
        "(select 1)",
        "a; drop table t",
        "random()",
        "now()",
        "__import__('os')",
        "",
        "date('now') > a",
        "unixepoch() > a",
        "julianday('now') > a",
        "datetime(a, 'localtime') > b",
    ],
)
def test_a_bad_expression_is_refused_at_the_start(sql):
    with pytest.raises(DeepGBMError, match="--where: cannot use"):
        Expression("--where", sql, is_condition=True)


def test_an_expression_that_fails_on_a_record_costs_only_that_record(snapshot):
    answers, outcomes = taken(snapshot, {"cents": 150}, {"cents": "many"}, {"cents": [1]}, derive="x=cents / 100")
    assert answers.predictions.tolist() == taken(snapshot, {"x": 1.5})[0].predictions.tolist()
    assert outcomes == {"unlabelled": 1, "unusable": 2}
    assert answers.rejected[0][1] == "--derive x fails: a value is not a number: 'many'"


def test_cloudevents_are_read_with_root_and_refused_without(snapshot):
    data = {name: value for name, value in ROW.items() if name != "id"}
    events = [{"specversion": "1.0", "id": "a", "type": "view", "data": form} for form in (data, json.dumps(data))]
    answers, _ = taken(snapshot, *events, root="data")
    assert list(answers.ids) == ["a", "a"]
    assert answers.predictions[:, 0] == pytest.approx(taken(snapshot, ROW)[0].predictions[0, 0])
    assert ["--root data" in why for _, why in taken(snapshot, *events)[0].rejected] == [True, True]


@pytest.mark.parametrize("copies", [1, 20])
def test_a_cloudevents_data_may_be_in_base64(snapshot, copies):
    def cloudevent(kind, data):
        return {"specversion": "1.0", "id": "a", "type": kind, "data_base64": base64.b64encode(data).decode()}

    data = {name: value for name, value in ROW.items() if name != "id"}
    events = [cloudevent("view", json.dumps(data).encode()), cloudevent("view", b"\xff"), cloudevent("photo", b"\xff")]
    inputs = InputSettings.of("events", None, {"root": "data", "where": "type = 'view' and coalesce(data.x, 2) > 1"})
    session = LearningSession(snapshot, LearningOptions(inputs=inputs))
    for _ in range(2):  # the second time, the compiled scan knows the envelope's fields
        answers = session.take(records(*events * copies), 0)
        assert list(answers.ids) == ["a"] * copies
        assert [why for _, why in answers.rejected] == ["its data_base64 is not a JSON object in Base64"] * copies
    assert answers.predictions[0, 0] == pytest.approx(taken(snapshot, ROW)[0].predictions[0, 0])
    inputs = InputSettings.of("events", None, {"root": "data", "where": "data.x > 1"})
    session = LearningSession(snapshot, LearningOptions(inputs=inputs))
    assert [len(session.take(records(*events[:1] * copies), 0).ids) for _ in range(2)] == [copies] * 2


@pytest.mark.parametrize("wrap", [lambda change: change, lambda change: {"schema": {}, "payload": change}])
def test_debezium_rows_are_events_their_updates_labels_and_deletes_are_skipped(snapshot, wrap):
    done = ROW | {"label": 1}
    changes = [("c", None, ROW), ("u", ROW, done), ("d", done, None)]
    changes = [wrap({"op": op, "before": before, "after": after}) for op, before, after in changes]
    answers, outcomes = taken(snapshot, *changes, None, root="after", labels_where="op = 'u'")
    assert (list(answers.ids), outcomes) == (["a"], {"learned": 1, "skipped": 1, "tombstone": 1})
    assert "after" in taken(snapshot, changes[0])[0].rejected[0][1].partition("--root")[2]


def test_a_derived_label_is_a_late_labels_and_not_its_events(snapshot):
    settings = {"where": "type = 'view'", "labels_where": "type = 'buy'", "derive": ["label=type = 'buy'"]}
    stream = [ROW | {"type": "view"}, {"type": "ping"}, ROW | {"id": "b", "type": "view"}, {"id": "a", "type": "buy"}]
    assert taken(snapshot, *stream, labels="events", **settings)[1] == {"learned": 1, "skipped": 1}
    with pytest.raises(DeepGBMError, match="--labels-where"):
        InputSettings.of("events", "events", {})


def test_an_id_that_is_only_in_the_key_joins(snapshot):
    session = joined(
        snapshot, [Record(b'{"x": 1}', key=b"7"), Record(b'{"label": 1}', topic="labels", key=b'{"id": 7}')]
    )
    assert counts(session.progress.label_outcomes) == {"joined": 1}


def test_a_new_key_is_named_once_with_the_nearest_column(snapshot, caplog):
    taken(snapshot, *[{"x": 1, "City": "c2"}] * 3)
    assert (
        caplog.text.count("the key 'City' is no column of the model, and is ignored; the nearest column is 'city'") == 1
    )


def test_a_root_given_as_json_text_has_paths(snapshot):
    changes = [{"after": json.dumps(row)} for row in (ROW, ROW | {"label": 1})]
    assert taken(snapshot, *changes, root="after", labels_where="after.label IS NOT NULL")[1] == {"learned": 1}


@pytest.mark.parametrize("root", [{"root": "data"}, {"derive": "id=id"}])
def test_binary_cloudevents_are_read_as_structured_ones(snapshot, root):
    def cloudevent(offset, kind, data):
        return Record(data, offset, headers=[("ce_specversion", b"1.0"), ("ce_id", b"a"), ("ce_type", kind)])

    settings = {"where": "type = 'view'", "labels_where": "type = 'click'"} | root
    settings["derive"] = ["label=1", *filter(None, [root.get("derive")])]
    session = LearningSession(snapshot, LearningOptions(inputs=InputSettings.of("events", None, settings)))
    answers = session.take([cloudevent(0, b"view", b'{"x": 1.5}'), cloudevent(1, b"click", None)], 0)
    session.flush()
    assert (list(answers.ids), counts(session.outcomes)) == (["a"], {"learned": 1})
    assert answers.predictions.tolist() == taken(snapshot, {"x": 1.5})[0].predictions.tolist()
    assert [*predictions(answers, lambda _: [b""]).headers] == [b""]


def test_a_key_that_an_expression_reads_is_not_said_to_be_ignored(snapshot, caplog):
    taken(snapshot, {"cents": 150, "colour": "red"}, derive=["euros=cents / 100", "x=euros"])
    assert "'colour'" in caplog.text and "cents" not in caplog.text and "euros" not in caplog.text
