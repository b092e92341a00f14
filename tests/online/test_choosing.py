"""Choosing among candidates: the answers, the loop through a session, and `evaluate`."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest

from deepgbm.bootstrap.settings import TableSettings
from deepgbm.bootstrap.tables.source import read_table
from deepgbm.learner.monitoring.choice_scores import attention, choice_scores
from deepgbm.learner.monitoring.status import status_of
from deepgbm.learner.settings import ChoiceSettings, JoinSettings
from deepgbm.model.data.choices import POSITION
from deepgbm.model.errors import DeepGBMError
from deepgbm.online import OnlineModel, Predictor
from deepgbm.online.capture.builder import TableBuilder
from deepgbm.online.evaluation.logged_choices import evaluate
from deepgbm.online.evaluation.off_policy import Shown, estimate
from deepgbm.online.evaluation.settings import EvaluateSettings
from deepgbm.online.learning_session import LearningOptions, LearningSession
from deepgbm.online.predictor import session_of
from deepgbm.online.records.router import InputSettings
from deepgbm.online.records.settings import TransformSettings
from deepgbm.store.directory import VersionStore
from support import ITEMS, Record, counts, joined, joining, records, rows_of, shown_items, table, trained


@pytest.fixture
def directory(chooser, tmp_path):
    VersionStore(tmp_path / "model").write(chooser)
    return tmp_path / "model"


@pytest.fixture
def model(directory):
    return OnlineModel(directory)


def request(name="q", segment="s0", **fields):
    return {"id": name, "segment": segment, "candidates": ITEMS} | fields


def indices(answer):
    return [chosen["index"] for chosen in answer["chosen"]]


def late(seconds, **fields):
    return Record(json.dumps(fields).encode(), 0, "labels", seconds * 1000)


def logged(chooser, *requests):
    """The events that answering `requests` gives."""
    answers = joining(chooser).take(records(*requests), 1e9)
    return records(*(event for answered in answers.requests for event in answered.events))


class TestAnswers:
    @pytest.mark.parametrize(
        ("column", "value"),
        [
            *(("segment", value) for value in (pd.NA, pd.NaT, pd.Interval(0, 5), pd.Period("2024-03"), b"s1")),
            *(("segment", value) for value in (np.str_("s1"), np.ma.masked, pd.Timestamp("2024-03-01 10:00"))),
            *(("price", value) for value in (pd.NA, np.float32(2), pd.Timedelta(seconds=2), np.timedelta64(2, "s"))),
        ],
    )
    def test_choose_takes_the_values_that_predict_takes(self, model, column, value):
        row = {"segment": "s0", "item": "i1", "price": 1.0} | {column: value}
        answer = model.choose({"segment": row["segment"], "candidates": [{"item": "i1", "price": row["price"]}]})
        assert answer["chosen"][0]["prediction"] == pytest.approx(model.predict([row | {"slot": 1}])["prediction"][0])

    def test_each_segment_gets_its_own_favourite_first(self, model):
        answers = model.choose([request(n, f"s{n}") for n in range(3)], top=2, explore=0)
        assert [indices(answer)[0] for answer in answers] == [0, 1, 2]
        first, second = answers[1]["chosen"]
        assert first | {"prediction": 0} == {"id": "1/1", "index": 1, "position": 1, "prediction": 0, "propensity": 1}
        assert first["prediction"] == pytest.approx(0.7, abs=0.12) and second["position"] == 2

    def test_the_value_decides_and_a_candidate_is_laid_over_the_request(self, model):
        candidates = [item | ({"margin": 100} if item["item"] == "i4" else {}) for item in ITEMS]
        assert indices(model.choose(request(candidates=candidates, margin=1), value="prediction * margin")) == [4]

    def test_a_table_may_have_no_context(self, tmp_path):
        frame = shown_items(600).filter(segment="s2").select("item", "label")
        VersionStore(tmp_path / "bare").write(trained(frame, id=None, candidate=["item"]).first_version())
        assert indices(OnlineModel(tmp_path / "bare").choose({"candidates": ITEMS}, explore=0)) == [2]

    def test_numpys_numbers_are_numbers(self, model):
        asked = request(candidates=[item | {"price": np.int64(item["price"]), 7: pd.Timestamp(0)} for item in ITEMS])
        assert indices(model.choose(asked | {"top": np.int64(1)}, value="prediction * price")) == [0]

    def test_reasons_come_if_asked(self, model):
        assert len(model.choose(request(), explain=2)["chosen"][0]["reasons"]) == 2

    def test_the_position_is_learned_and_biases_no_ranking(self, chooser):
        session = joining(chooser)
        seen = attention(session.model, rows_of(shown_items(300), session.schema))
        assert seen == pytest.approx([1, 0.5], abs=0.12)

    def test_propensities_are_the_frequencies_and_an_id_fixes_the_draw(self, model):
        new = [{"item": f"new{n}", "price": 1 + n / 100} for n in range(4)]
        asked = [request(n, candidates=ITEMS[3:] + new) for n in range(3000)]
        answers = model.choose(asked, top=2)
        seen = Counter(
            (chosen["index"], chosen["position"], chosen["propensity"]) for a in answers for chosen in a["chosen"]
        )
        assert len({choice[:2] for choice in seen}) == len(seen) > 3
        for (_, _, propensity), count in seen.items():
            assert abs(count - 3000 * propensity) <= 4 * (3000 * propensity * (1 - propensity)) ** 0.5 + 1
        assert model.choose(asked[:50], top=2) == answers[:50]

    def test_a_new_item_gets_its_chance_unless_exploring_is_capped(self, model):
        asked = [request(n, candidates=[*ITEMS[3:], {"item": "new"}]) for n in range(500)]
        greedy = indices(model.choose(asked[0], explore=0))
        shares = {
            share: np.mean([indices(a) != greedy for a in model.choose(asked, explore=share)]) for share in (0, 0.02)
        }
        assert shares[0] == 0 and shares[0.02] < 0.05
        assert any(indices(answer) == [3] for answer in model.choose(asked))

    def test_a_settled_choice_is_hardly_explored(self, model):
        assert model.choose(request())["chosen"][0]["propensity"] > 0.97

    def test_it_follows_a_change_of_taste(self, model):
        random = np.random.default_rng(0)
        for turn in range(40):
            shown = [ITEMS[indices(answer)[0]] for answer in model.choose([request(f"{turn} {n}") for n in range(40)])]
            chances = [0.7 if item["item"] == "i5" else 0.1 for item in shown]
            labels = (random.random(40) < chances).tolist()
            model.learn(
                [item | {"segment": "s0", "slot": 1, "label": y} for item, y in zip(shown, labels, strict=True)]
            )
        assert indices(model.choose(request(), explore=0)) == [5]

    def test_none_a_repeat_and_a_top_beyond_their_number(self, model):
        assert model.choose(request(candidates=[]))["chosen"] == []
        assert sorted(indices(model.choose(request(candidates=[ITEMS[0], ITEMS[0], ITEMS[1]], top=9)))) == [0, 2]

    @pytest.mark.parametrize(
        ("fields", "value", "why"),
        [
            ({"candidates": None}, None, "'candidates' is missing"),
            ({"candidates": ["i1"]}, None, "candidate 0 is not an object"),
            ({"candidates": [{"sku": 1}]}, None, "no key of a candidate"),
            ({"candidates": [{"price": "dear"}]}, None, "candidate 0: field 'price' is not a number"),
            ({"candidates": [{"item": "a"}] * 10_001}, None, "up to 10,000 candidates"),
            ({"top": 0}, None, "'top' is a whole number"),
            ({}, "prediction * margin", "field 'margin' is missing"),
            ({}, "item", "is not a number"),
        ],
    )
    def test_a_bad_request_is_refused_with_its_cause(self, model, fields, value, why):
        with pytest.raises(DeepGBMError, match=why):
            model.choose(request(**fields), value=value)


class TestLoop:
    def test_a_request_is_answered_and_only_the_chosen_are_learned(self, chooser):
        answers = (session := joining(chooser)).take(records(request(top=2), request(top="x")), 1e9)
        [answered], [(_, why)] = answers.requests, answers.rejected
        assert answered.answer.chosen[0].id == "q/0" and "'top'" in why
        assert counts(session.outcomes) == {"request": 1, "unusable": 1}
        events = records(*answered.events)
        assert not joining(chooser).take(events, 1e9).records  # their predictions were in the answer
        session = joined(chooser, [*events, late(1, id="q/0", label=1)], 100, default_label="0")
        recent = session.vitals().recent
        assert recent.labels.tolist() == [1, 0] and not session.progress.unknown_keys
        assert recent.predictions[:, 0].tolist() == [chosen.prediction for chosen in answered.answer.chosen]
        assert choice_scores(recent) == pytest.approx({"gain_per_request": 1, "exploring_share": 0, "ndcg": 1}, abs=0.5)

    def test_a_model_that_cannot_choose_says_so(self, snapshot):
        [(_, why)] = joining(snapshot).take(records({"y": 1, "candidates": [{"x": 1}]}), 1e9).rejected
        assert "without --candidate" in why

    @pytest.mark.parametrize("first", ["events", "reports"])
    @pytest.mark.parametrize("restart", [[], ["restart"]])
    def test_a_caller_reports_what_it_showed(self, chooser, first, restart):
        events = logged(chooser, request(top=2))
        one, two = (json.loads(event.value)["id"] for event in events)
        reports = [late(0, id=one, shown=False), late(0, id=two, position=1)]
        steps = [events, *restart, reports][:: 1 if first == "events" else -1]
        session = joined(chooser, *steps, *restart, [late(2, id=two, label=1)], 100, default_label="0")
        assert counts(session.outcomes) == {"learned": 1, "not_shown": 1} and session.progress.waiting == 0
        recent = session.vitals().recent
        assert (recent.choices[:, POSITION].tolist(), recent.labels.tolist()) == ([1], [1])
        assert (
            recent.categories.tolist()
            == rows_of(pl.DataFrame([json.loads(events[1].value) | {"slot": 1}]), session.schema).categories.tolist()
        )

    def test_a_request_in_an_envelope_gets_derived_columns_for_each_candidate(self, chooser):
        shaping = TransformSettings(root="data", where="type = 'search'", derive=["price = cents / unit"])
        session = LearningSession(chooser, LearningOptions(inputs=InputSettings("labels", transform=shaping)))
        asked = request(candidates=[{"item": "i0", "cents": 250}])
        [answered] = session.take(records({"type": "search", "unit": 100, "data": asked}), 1e9).requests
        assert json.loads(answered.events[0])["price"] == 2.5
        session.take(records(*answered.events), 1e9)
        assert session.progress.waiting == 1

    def test_entities_count_what_was_shown(self):
        frame = shown_items(1500).with_columns(at=1_700_000_000 + pl.int_range(1500))
        columns = {"candidate": ["item", "price"], "position": "slot", "time": "at", "entity": ["item"], "id": None}
        session, probe = joining(trained(frame, **columns).first_version()), frame[-1:].with_columns(item=pl.lit("i0"))
        before = session.predict(rows_of(probe, session.schema))
        asked = [request(n, at=1_700_001_499) for n in range(50)]
        answers = session.take(records(*asked), 2e9)
        assert session.predict(rows_of(probe, session.schema)) == before
        session.take(records(*(answered.events[0] for answered in answers.requests)), 2e9)
        assert session.predict(rows_of(probe, session.schema)) != before

    def test_status_leads_from_ranking_with_predict_to_choose(self, snapshot, tmp_path):
        (store := VersionStore(tmp_path)).write(snapshot)
        frame = table(2000, seed=1).with_columns(city=pl.format("c{}", pl.int_range(2000) // 20 % 8))
        events = records(*frame.drop("label").iter_rows(named=True))
        clicks = [late(1, id=name, label=1) for name in frame.filter(label=1)["id"][::4]]
        session = joined(snapshot, events, clicks, 100, default_label="0", join_check=False)
        store.write(session.save(snapshot.header, 2, "time"))
        assert "groups of about 20" in status_of(store)["choices"]["text"]


def evaluated(directory, log, **settings):
    session, log = session_of(Predictor(directory)), read_table(log, TableSettings())
    return evaluate(session, log, ChoiceSettings.among(settings), EvaluateSettings.among(settings))


class TestEvaluate:
    def test_a_flat_log_gives_the_true_gain(self, directory):
        log = shown_items(8000, seed=1).with_columns(propensity=1 / 6)
        found = evaluated(directory, log, explore=0)
        for interval in (found.self_normalised, found.doubly_robust):
            assert interval.low < 0.7 + 0.1 < interval.high < interval.low + 0.2
        assert found.logged.gain == pytest.approx(1.5 * (0.7 + 5 * 0.2) / 6, abs=0.04)
        assert evaluated(directory, log, explore=0, gain="10 * prediction").self_normalised.gain == pytest.approx(
            10 * found.self_normalised.gain
        )

    def test_a_captured_log_tells_of_its_own_choices_and_not_of_others(self, chooser, directory, tmp_path):
        asked = [request(n, f"s{n % 3}", top=2) for n in range(300)]
        events = logged(chooser, *asked)
        names = [json.loads(event.value)["id"] for event in events]
        reports = [late(1, id=names[1], shown=False), late(1, id=names[3], position=1), late(1, id=names[6], shown=0)]
        joins = JoinSettings(label_wait=10, default_label="0")
        builder = TableBuilder(InputSettings("labels"), "id", "label", joins, tmp_path)
        builder.add([*records(asked[0]), *events, *reports, *(late(2, id=name, label=1) for name in names[::4])], None)
        builder.write(log := tmp_path / "log.parquet", {}, {})
        assert pl.read_parquet(log)["slot"][:4].to_list() == [1, 1, 1, 1] and builder.counts["not shown"] == 2
        assert (evaluation := evaluated(directory, log)).requests == 300
        assert evaluation.self_normalised.gain == pytest.approx(evaluation.logged.gain) == pytest.approx(0.5)
        other = evaluated(directory, log, value="-prediction")
        assert other.doubly_robust is None and "has tried only" in other.cannot_tell
        assert trained(log, candidate=["item", "price"], position="slot").model.schema.feature_columns == (
            "price",
            "segment",
            "item",
            "slot",
        )

    @pytest.mark.parametrize("propensity", [0, 1.5, None])
    def test_a_bad_propensity_names_its_row(self, directory, propensity):
        with pytest.raises(DeepGBMError, match=r"row 2 .* 'propensity' is not a chance"):
            evaluated(directory, shown_items(2).with_columns(propensity=pl.Series([0.5, propensity], dtype=float)))

    def test_the_interval_covers_the_truth(self):
        chances, old, new, covered = np.array([0.1, 0.2, 0.4]), np.array([0.6, 0.3, 0.1]), np.array([0.1, 0.2, 0.7]), 0
        for random in map(np.random.default_rng, range(200)):
            chosen, guesses = random.choice(3, 2000, p=old), chances + 0.1
            gains, anew = random.random(2000) < chances[chosen], np.full(2000, guesses @ new)
            found = estimate(Shown(np.arange(2000), np.ones(2000), gains, (new / old)[chosen], guesses[chosen], anew))
            covered += (
                found.doubly_robust is not None and found.doubly_robust.low < chances @ new < found.doubly_robust.high
            )
        assert covered >= 180
