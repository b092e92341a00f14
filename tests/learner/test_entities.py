"""The memory of each key, from the bootstrap to the scorers."""

import sys
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap.report import Observer
from deepgbm.learner.entities import Entities
from deepgbm.learner.learner import Learner
from deepgbm.model import DeepGBMError
from deepgbm.model.arrays import section
from deepgbm.model.features.entities import entity_features_of
from deepgbm.model.losses import loss_for
from deepgbm.model.scores import score
from deepgbm.online import Predictor
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.run import FROZEN, LEARNER, backtest
from deepgbm.online.follower import Follower
from deepgbm.online.requests import submit
from deepgbm.online.session import Session
from deepgbm.store.directory import VersionStore
from deepgbm.store.requests import new_request
from deepgbm.store.writer import VersionWriter
from examples.simulate_fraud import START, as_known_on, payments
from support import QUICK, Record, assert_same_arrays, encoded, joining, process, rows_of, table, trained

COLUMNS = {"label": "fraud", "id": "payment", "time": "paid_at", "label_time": "judged_at"}
PAYMENTS = payments(24, np.random.default_rng(1))
EXPORTED = START + timedelta(days=14)
HISTORY, LIVE = as_known_on(PAYMENTS, EXPORTED), PAYMENTS.filter(pl.col("paid_at") >= EXPORTED)
WAIT = 5 * 86_400


@pytest.fixture(scope="module")
def bootstrapped():
    return trained(HISTORY, **COLUMNS)


@pytest.fixture(scope="module")
def first(bootstrapped):
    return bootstrapped.first_version()


@pytest.fixture
def stored(first, tmp_path):
    (store := VersionStore(tmp_path / "model")).write(first)
    return store


def sent(frame, topic, at):
    times = frame[at].dt.epoch("ms")
    values = encoded(frame.with_columns(pl.col(pl.Datetime).cast(pl.String)))
    return [Record(value, n, topic, time) for n, (value, time) in enumerate(zip(values, times, strict=True))]


def events(frame):
    return sent(frame.drop("fraud", "judged_at"), "events", "paid_at")


def stream(days):
    """The payments and the verdicts of the first live days, in time order."""
    live = EXPORTED, EXPORTED + timedelta(days=days)
    verdicts = PAYMENTS.filter(pl.col("judged_at").is_between(*live)).select("payment", "fraud", "judged_at")
    records = events(LIVE.filter(pl.col("paid_at") < live[1])) + sent(verdicts, "labels", "judged_at")
    return sorted(records, key=lambda record: record.timestamp)


def take(session, records):
    return session.take(records, 4e9).predictions


def label_arrays(version):
    return {name: array for name, array in section(version.arrays, "entities").items() if "outcomes.values" in name}


def run(frame, **settings):
    settings = COLUMNS | QUICK | settings
    return backtest(Replay.read(frame, settings, Observer()), settings, Observer())


def chosen(frame, **settings):
    return Replay.read(frame, COLUMNS | settings, Observer()).schema.keys


class TestChoosing:
    @pytest.mark.integration
    def test_keys_and_time_scales_follow_from_the_data(self):
        random = np.random.default_rng(0)
        noise = {"weather": random.choice(["dry", "wet"], len(PAYMENTS)), "shop": ["the only"] * len(PAYMENTS)}
        keys = chosen(PAYMENTS.with_columns(**{name: pl.Series(values) for name, values in noise.items()}))
        assert {key.name for key in keys if len(key.columns) == 1} == {"customer", "terminal"}
        assert (keys[0].half_lives, list(keys[0].numbers)) == ((86_400, 7 * 86_400, 30 * 86_400), ["amount"])
        faster = PAYMENTS.with_columns(pl.col("paid_at", "judged_at").dt.epoch("s") / 1440)
        assert chosen(faster)[0].half_lives == (60, 600, 3600)

    def test_a_column_with_few_values_is_a_key_if_its_past_predicts(self):
        random = np.random.default_rng(0)
        machine, levels = random.integers(8, size=8000), random.normal(0, 0.05, (8000, 8)).cumsum(axis=0)
        surge = random.normal(0, 0.3, 8000)
        heat = 10 * machine + levels[np.arange(8000), machine] + surge
        frame = pl.DataFrame({"at": np.arange(8000), "machine": machine.astype(str), "heat": heat, "y": surge > 0.2})
        [key] = Replay.read(frame, {"label": "y", "time": "at"}, Observer()).schema.keys
        assert key.name == "machine"

    def test_entity_names_them(self):
        numbered = PAYMENTS.with_columns(pl.col("customer").str.slice(1).cast(int))
        keys = chosen(numbered, entity=["customer", "customer+terminal"])
        assert [key.columns for key in keys] == [("customer",), ("customer", "terminal")]
        assert not chosen(PAYMENTS, memory=False) and not chosen(PAYMENTS, preset="paper")

    @pytest.mark.parametrize(
        ("settings", "complaint"),
        [
            ({"entity": "custmer"}, "the nearest is 'customer'"),
            ({"entity": "payment"}, "both --id and --entity"),
            ({"entity": "customer", "memory": False}, "--no-memory"),
            ({"entity": "customer", "time": None, "label_time": None}, "--entity needs --time"),
            ({"time": None}, "--label-time needs --time"),
            ({"label_time": "amount", "numeric": "amount"}, "both --numeric and --label-time"),
        ],
    )
    def test_a_wrong_flag_is_explained(self, settings, complaint):
        with pytest.raises(DeepGBMError, match=complaint):
            trained(HISTORY[:500], **COLUMNS | settings)


@pytest.mark.integration
def test_no_later_row_and_no_label_that_is_not_yet_known_moves_a_prediction():
    frame, cut = PAYMENTS[:16_000], 9001  # within a block, and after the first refit
    later, unknown = pl.int_range(len(frame)) >= cut, pl.col("judged_at") >= frame["paid_at"][cut - 1]
    changed = frame.with_columns(
        amount=pl.when(later).then(pl.col("amount") * 9).otherwise("amount"),
        customer=pl.when(later).then(pl.col("customer").reverse()).otherwise("customer"),
        fraud=pl.when(unknown).then(1 - pl.col("fraud")).otherwise("fraud"),
    )
    before, after = run(frame, warmup=0.3), run(changed, warmup=0.3)
    assert before.replay.schema.keys and before.progress.refits
    for model in (LEARNER, FROZEN):
        differs = (before.predictions[model] != after.predictions[model]).any(axis=1)
        assert before.replay.warmup + differs.argmax() == cut


@pytest.mark.slow
def test_the_memory_finds_frauds_that_no_column_shows():
    results = run(PAYMENTS, warmup=0.5), run(PAYMENTS, warmup=0.5, memory=False)
    with_memory, without = (result.replay.score(result.predictions[LEARNER])["pr_auc"] for result in results)
    assert with_memory > without + 0.1


class TestLabelTime:
    @pytest.mark.integration
    def test_the_estimate_is_near_the_live_score_and_without_it_far_above(self, bootstrapped, first):
        report, hopeful = (
            bootstrapped.report,
            trained(HISTORY.drop("judged_at"), **COLUMNS | {"label_time": None}).report,
        )
        predicted = take(joining(first, label_wait=WAIT), stream(10))
        live = score(loss_for("binary"), predicted, LIVE["fraud"].to_numpy())["pr_auc"]
        assert report.model_scores["pr_auc"] < live + 0.05 < hopeful.model_scores["pr_auc"] - 0.1
        assert hopeful.assumes_prompt_labels and not report.assumes_prompt_labels
        assert report.validation_positives == HISTORY["fraud"].drop_nulls()[-report.validation_rows :].sum()

    def test_rows_that_were_not_yet_judged_wait_for_their_labels(self, bootstrapped, first):
        session = joining(first, label_wait=WAIT)
        assert session.progress.waiting == bootstrapped.report.awaited_rows == HISTORY["fraud"].null_count()
        take(session, stream(5))
        session.advance(4e9)
        assert not session.progress.label_outcomes["unmatched"]

    def test_where_only_frauds_have_a_time_the_latest_rows_are_not_taken_to_be_honest(self):
        chargebacks = HISTORY.with_columns(pl.col("fraud").fill_null(0), judged_at=pl.when(fraud=1).then("judged_at"))
        report = trained(chargebacks, **COLUMNS).report
        assert report.rows + report.awaited_rows == len(HISTORY) and 3500 < report.awaited_rows < 4500


@pytest.mark.integration
def test_a_restart_counts_nothing_twice_and_late_labels_still_reach_their_keys(first, stored):
    records, steady, crashing = stream(4), joining(first, label_wait=WAIT), joining(first, label_wait=WAIT)
    expected = take(steady, records)
    before = take(crashing, records[:2048])
    stored.write(crashing.save(first.header, 2, "time"))
    take(crashing, records[2048:3000])
    restarted = joining(stored.latest(), label_wait=WAIT)
    np.testing.assert_array_equal(np.concatenate([before, take(restarted, records[2048:])]), expected)
    memories = [section(session.save(first.header, 3, "time").arrays, "entities") for session in (steady, restarted)]
    assert_same_arrays(*memories)
    assert restarted.progress.label_outcomes["joined"] == sum(record.topic == "labels" for record in records)


def test_the_bootstrap_and_the_learner_build_the_same_memory(first):
    learner, later = Learner(first), LIVE[:2000].with_columns(fraud=None)
    process(learner, later)
    longer = trained(pl.concat([HISTORY, later]), **COLUMNS).entities.state()
    for name, array in learner.needed(Entities).features.state().items():
        if ".activity." in name:
            np.testing.assert_array_equal(array, longer[name], name)


def test_a_table_is_predicted_as_the_learner_would_in_any_order_and_leaves_no_trace(first, stored):
    frame, predictor = LIVE[:600].unique("paid_at", maintain_order=True), Predictor(stored.directory)
    learner = Learner(first)
    rows = learner.needed(Entities).features.observe(rows_of(frame, learner.model.schema))
    expected = learner.model.for_serving().predictions(rows)[:, 0]
    np.testing.assert_allclose(predictor.predict(frame.reverse())["prediction"].reverse(), expected, 1e-4)
    np.testing.assert_allclose(predictor.predict(frame)["prediction"], expected, 1e-4)


def test_a_scorer_follows_the_memory_by_deltas(first, stored):
    learner = joining(first, label_wait=WAIT)
    writer = VersionWriter(stored, start := learner.save_changes(first.header, 2, "start"), 1.0)
    learner.note_written(start, writer.write_first())
    follower, records = Follower(stored), stream(2)
    for now, part in enumerate((records[:1000], records[1000:])):
        take(learner, part)
        writer.note_model(learner.model_changes())
        writer.write_delta(*learner.describe_model())
        follower.follow(now)
    served, following = follower.current, events(LIVE.filter(pl.col("paid_at") >= EXPORTED + timedelta(days=2))[:300])
    assert follower.live
    scorer = Session(served.model, served.header.version, served.operators)
    scored = np.concatenate([take(scorer, following[:100]), take(scorer, following[100:])])
    np.testing.assert_allclose(scored, take(learner, following), rtol=0.01)


class TestOperations:
    @pytest.fixture
    def used(self, first, stored):
        session = joining(first, label_wait=WAIT)
        take(session, stream(2))
        session.progress.offsets = {"events": {0: 1}}
        stored.write(session.save(first.header, 2, "time"))
        return stored

    def test_a_rollback_takes_back_the_labels_and_keeps_the_events(self, used, first):
        submit(used, new_request("rollback", 1))
        rolled, running = used.read(3), used.read(2)
        np.testing.assert_array_equal(*(v.arrays["entities.key0.activity.values"] for v in (rolled, running)))
        for name, array in label_arrays(first).items():
            np.testing.assert_array_equal(label_arrays(rolled)[name][: len(array)], array)
            assert (label_arrays(running)[name][: len(array)] != array).any()

    def test_a_new_bootstrap_keeps_the_running_counts_of_the_keys_that_it_shares(self, used):
        other = trained(HISTORY, **COLUMNS, entity=["customer+terminal", "customer"]).first_version()
        submit(used, new_request("bootstrap"), other)
        after, place = used.latest(), [key.name for key in used.header(2).origin.schema.keys].index("customer")
        running = used.read(2).arrays[f"entities.key{place}.activity.values"]
        np.testing.assert_array_equal(after.arrays["entities.key1.activity.values"], running)
        np.testing.assert_array_equal(*(v.arrays["entities.key0.activity.values"] for v in (after, other)))
        session = joining(after, label_wait=WAIT)
        take(session, stream(3)[len(stream(2)) :])
        assert session.progress.label_outcomes["joined"] > after.header.progress.label_outcomes["joined"] + 900

    def test_a_pin_holds_the_model_and_not_the_memory(self, used):
        submit(used, new_request("pin", 1))
        served = Follower(used).current
        assert served.header.version == 1
        assert_same_arrays(served.operators["entities"].state(), section(used.read(2).arrays, "entities"))


def test_the_guard_takes_a_flood_of_wrong_labels_out_of_the_memory():
    frame = table(12_000).with_columns(at=pl.int_range(12_000))
    learner = Learner(trained(frame[:3000], time="at", entity="city").first_version())
    process(learner, frame[3000:7000])
    process(learner, frame[7000:10_000].with_columns(label=1 - pl.col("label")))
    process(learner, frame[10_000:11_000])
    rows = learner.needed(Entities).features.look_up_table(rows_of(frame[11_000:], learner.model.schema))
    assert learner.progress.rollbacks == 1
    assert rows.remembered[frame["city"][11_000:].to_numpy() == "c7", -1].min() > 0.65


def test_a_model_without_keys_loads_none_of_the_memorys_code(snapshot, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepgbm.model.features.entities.entity_features", None)  # importing it now fails
    process(learner := Learner(snapshot), table(300))
    assert not section(learner.save(snapshot.header, 2, "time").arrays, "entities")
    with pytest.raises(ImportError):
        entity_features_of(Replay.read(PAYMENTS[:5000], COLUMNS, Observer()).schema, {})


def test_an_event_that_is_sent_again_is_a_duplicate_though_its_entities_have_counted_it(first):
    session, [payment] = joining(first, label_wait=WAIT), encoded(LIVE.drop("fraud", "judged_at")[:1].cast(pl.String))
    now = int(EXPORTED.timestamp()) * 1000
    session.take([Record(payment, 0, timestamp=now), Record(payment, 1, timestamp=now + 60_000)], 2e9)
    assert session.outcomes["duplicate"] == 1
