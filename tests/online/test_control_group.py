"""--holdout: the assignment, the logged chances, and the uplift's interval."""

import json
from collections import Counter

import polars as pl
import pytest

from benchmarks.uplift import SCENARIOS, watch
from deepgbm.bootstrap.settings import TableSettings
from deepgbm.bootstrap.tables.source import read_table
from deepgbm.learner.monitoring.status import status_of
from deepgbm.learner.settings import ChoiceSettings, JoinSettings
from deepgbm.model.errors import DeepGBMError
from deepgbm.online import OnlineModel, Predictor, backtest
from deepgbm.online.evaluation.logged_choices import evaluate
from deepgbm.online.evaluation.settings import EvaluateSettings
from deepgbm.online.learning_session import LearningOptions, LearningSession
from deepgbm.online.predictor import session_of
from deepgbm.online.records.router import InputSettings
from deepgbm.store.directory import VersionStore
from support import ITEMS, QUICK, Record, records, refusal

OWN_ORDER = ITEMS[::-1]  # which puts first an item that no segment likes


@pytest.fixture
def directory(chooser, tmp_path):
    VersionStore(tmp_path / "model").write(chooser)
    return tmp_path / "model"


def requests(count, **fields):
    return [{"id": n, "segment": f"s{n % 3}", "candidates": OWN_ORDER} | fields for n in range(count)]


def groups(directory, asked, **settings):
    return [answer["group"] for answer in OnlineModel(directory).choose(asked, **settings)]


def session_with(version, holdout=0.5):
    inputs = InputSettings("labels", choosing=ChoiceSettings(holdout=holdout))
    return LearningSession(version, LearningOptions(join=JoinSettings(label_wait=10, default_label="0"), inputs=inputs))


@pytest.fixture(scope="module")
def log(chooser):
    """The events of 1,500 requests, half in the control group. Only a segment's own item is clicked."""
    answers = session_with(chooser).take(records(*requests(1500)), 1e9)
    events = [json.loads(event) for answered in answers.requests for event in answered.events]
    return [event | {"label": int(event["item"][1] == event["segment"][1])} for event in events]


def test_the_control_group_gets_its_own_order_and_keeps_its_members_as_it_grows(directory):
    answers = OnlineModel(directory).choose(requests(600), top=2, holdout=0.2)
    control = [answer for answer in answers if answer["group"] == "control"]
    assert len(control) == pytest.approx(120, abs=30)
    assert all([chosen["index"] for chosen in answer["chosen"]] == [0, 1] for answer in control)
    assert {answer["group"] for answer in answers} == {"control", "model"}
    assert set(groups(directory, [requests(600)[answer["id"]] for answer in control], holdout=0.5)) == {"control"}
    assert set(groups(directory, requests(20), holdout=1)) == {"control"}
    assert "group" not in OnlineModel(directory).choose(requests(1)[0])


def test_the_assignment_is_the_same_in_every_process_and_release(directory):
    assert "".join(group[0] for group in groups(directory, requests(16), holdout=0.5)) == "mmmmccccmcmmcmmc"


def test_a_column_assigns_all_requests_of_a_value_alike_however_it_is_spelt(directory):
    by_segment = {"holdout": 0.5, "holdout_by": "segment"}
    found = set()
    for number in range(12):
        asked = [*requests(3, segment=number), *requests(3, segment=f"{number}.0")]
        [group] = set(groups(directory, asked, **by_segment))
        found.add(group)
    assert found == {"control", "model"}
    anonymous = requests(16, segment=None)
    assert groups(directory, anonymous, **by_segment) == groups(directory, anonymous, holdout=0.5)


def test_propensities_are_the_frequencies_over_both_groups(directory):
    asked = requests(2000, segment="s0", candidates=[ITEMS[5], ITEMS[0], ITEMS[4]])
    answers = OnlineModel(directory).choose(asked, top=3, holdout=0.3)
    seen = Counter((c["index"], c["position"], c["propensity"]) for answer in answers for c in answer["chosen"])
    assert len({choice[:2] for choice in seen}) == len(seen) > 3
    for (_, _, propensity), count in seen.items():
        assert count / 2000 == pytest.approx(propensity, abs=0.04)


def test_evaluate_finds_the_gain_of_the_model_alone_in_a_log_with_a_control_group(directory, log):
    table = read_table(pl.DataFrame(log[:600]), TableSettings())
    found = evaluate(session_of(Predictor(directory)), table, ChoiceSettings(explore=0), EvaluateSettings())
    assert found.logged.gain == pytest.approx(0.5, abs=0.07)
    assert found.self_normalised.gain == pytest.approx(1) and found.support > 0.9


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"holdout": 1.5}, "--holdout: .* less than or equal to 1"),
        ({"holdout": -0.1}, "--holdout: .* greater than or equal to 0"),
        ({"holdout_by": "segment"}, "--holdout-by needs --holdout"),
        ({"holdout": 0.1, "holdout_by": "user"}, "no column 'user'"),
        ({"holdout": 0.1, "holdout_by": "item"}, "not the same for all"),
    ],
)
def test_bad_settings_are_refused(directory, settings, why):
    with pytest.raises(DeepGBMError, match=why):
        OnlineModel(directory).choose(requests(1), **settings)


def test_a_server_refuses_an_unknown_column_at_its_start(directory):
    assert "no column 'user'" in refusal("serve", directory, "--port", 1, "--holdout", 0.1, "--holdout-by", "user")


def test_status_counts_settled_outcomes_only_and_follows_corrections_and_restarts(chooser, directory, log):
    def uplift(number):
        session.flush()
        VersionStore(directory).write(session.save(chooser.header, number, "time"))
        return status_of(VersionStore(directory)).get("uplift")

    def labels(events, seconds):
        values = [json.dumps({"id": event["id"], "label": 1}).encode() for event in events]
        return [Record(value, 0, "labels", seconds * 1000) for value in values]

    session = session_with(chooser)
    session.take(records(*({**event, "label": None} for event in log)), 1e9)
    session.take(labels([event for event in log if event["label"]], 1), 1e9)
    assert uplift(2) is None  # the clicks have come, and the waits of the others are still open

    session.advance(100)
    found = uplift(3)
    control = [event for event in log if event["choice_control"]]
    assert (found["control_requests"], found["model_requests"]) == (len(control), 1500 - len(control))
    assert found["verdict"] == "better" and found["control_gain"] == pytest.approx(0, abs=1e-9)
    assert [found["low"], found["uplift"], found["high"]] == pytest.approx([1, 1, 1])

    session = session_with(VersionStore(directory).latest())
    session.take(labels(control[:100], 2), 1e9)
    corrected = uplift(4)
    assert corrected["control_gain"] == pytest.approx(100 / len(control))
    assert corrected["control_requests"] == len(control)


def test_the_report_of_a_captured_log_gives_the_uplift(log):
    columns = {"label": "label", "candidate": ["item", "price"], "peers": "none"}
    page = backtest(pl.DataFrame(log), **columns, **QUICK).html()
    assert "Against the control group, the model is better: +1 for each request" in page


@pytest.mark.parametrize("name", ["customers", "rare clicks", "growing share"])
def test_an_interval_that_is_watched_seldom_claims_a_gain_where_there_is_none(name):
    runs = [watch(SCENARIOS[name], gain=0, seed=seed, looks=20) for seed in range(200)]
    assert sum(run.ever_missed for run in runs) <= 10


def test_it_says_nothing_before_the_first_clicks():
    runs = [watch(SCENARIOS["rare clicks"], gain=0.3, seed=seed, looks=40) for seed in range(40)]
    assert sum(run.ever_missed for run in runs) <= 2


def test_it_covers_a_true_gain_and_finds_it():
    runs = [watch(SCENARIOS["requests"], gain=0.3, seed=seed, looks=20) for seed in range(100)]
    assert sum(run.ever_missed for run in runs) <= 5
    assert sum(run.found_at is not None for run in runs) >= 90
