"""How often the control group's interval ever misses the truth while it is watched, on simulated requests.

Beside it stands an ordinary 95% interval that takes requests for independent, and is looked at as often.

    python -m benchmarks.uplift
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deepgbm.learner.monitoring.uplift import GroupTotals
from deepgbm.model.arrays import Array
from deepgbm.model.data import choices
from deepgbm.model.data.schema import Rows

SEEDS = 200
LOOKS = 200
TRUE_GAIN = 0.3  # as a share of the control group's gain


@dataclass(frozen=True)
class Scenario:
    requests: int = 20_000
    chances: tuple[float, float] = (0.1, 0.1)  # of a click in the control group, in the first half and in the second
    shares: tuple[float, float] = (0.5, 0.5)  # of the control group, likewise
    customers: int = 0  # by which requests are assigned. They differ in their chances and in how often they come
    amounts: bool = False  # a click brings a log-normal amount


SCENARIOS = {
    "requests": Scenario(),
    "customers": Scenario(customers=1000),
    "rare clicks": Scenario(chances=(0.002, 0.002), shares=(0.05, 0.05)),
    "amounts": Scenario(shares=(0.1, 0.1), amounts=True),
    "growing share": Scenario(chances=(0.05, 0.15), shares=(0.9, 0.1)),
}


class Watched(NamedTuple):
    ever_missed: bool
    found_at: int | None  # the requests after which it first claimed a gain
    ordinary_ever_missed: bool


def simulated(scenario: Scenario, gain: float, seed: int) -> tuple[Rows, Array]:
    """Logged choices, and after each of them the true uplift so far."""
    random = np.random.default_rng(seed)
    count = scenario.requests
    half = np.arange(count) * 2 // count
    usual_chances = np.array(scenario.chances)[half]
    shares = np.array(scenario.shares)[half]
    units = np.arange(count)
    tastes = np.ones(count)
    if scenario.customers:
        activity = random.lognormal(0, 1.5, scenario.customers)
        units = random.choice(scenario.customers, count, p=activity / activity.sum())
        tastes = random.uniform(0, 2, count)[units]
    is_control = random.random(count)[units] < shares
    buckets = random.integers(choices.BUCKETS, size=count)[units]
    labels = (random.random(count) < usual_chances * tastes * np.where(is_control, 1, 1 + gain)).astype(float)
    if scenario.amounts:
        labels *= random.lognormal(-0.5, 1, count)  # whose mean is 1

    logged = np.zeros((count, choices.POSITION + 1))
    logged[:, [choices.COUNT, choices.VALUE_SLOPE]] = 1
    nothing = np.zeros((count, 0))
    groups = np.column_stack([shares, is_control, buckets])
    rows = Rows(numbers=nothing, categories=nothing, choices=logged, groups=groups, labels=labels)
    overlap = shares * (1 - shares)
    return rows, gain * (overlap * usual_chances).cumsum() / overlap.cumsum()


def watch(scenario: Scenario, gain: float, seed: int, looks: int = LOOKS) -> Watched:
    rows, truths = simulated(scenario, gain, seed)
    totals = GroupTotals()
    step = len(rows) // looks
    ever_missed = ordinary_ever_missed = False
    found_at = None
    for seen in range(step, len(rows) + 1, step):
        totals.add(rows[seen - step : seen])
        uplift = totals.uplift()
        if not uplift:
            continue
        truth = truths[seen - 1]
        ever_missed |= not uplift.low <= truth <= uplift.high
        ordinary_ever_missed |= _ordinary_interval_misses(rows[:seen], truth)
        if found_at is None and uplift.verdict == "better":
            found_at = seen
    return Watched(ever_missed, found_at, ordinary_ever_missed)


def _ordinary_interval_misses(rows: Rows, truth: float) -> bool:
    assert rows.groups is not None
    is_control = rows.groups[:, choices.CONTROL] == 1
    control = rows.labels[is_control]
    model = rows.labels[~is_control]
    standard_error = np.sqrt(control.var() / len(control) + model.var() / len(model))
    return bool(abs(model.mean() - control.mean() - truth) > 1.96 * standard_error)


def main() -> None:
    print("| Requests | No gain: ever missed | The ordinary interval | A gain: ever missed | Found | Median requests |")
    for name, scenario in SCENARIOS.items():
        without = [watch(scenario, 0, seed) for seed in range(SEEDS)]
        gaining = [watch(scenario, TRUE_GAIN, seed) for seed in range(SEEDS)]
        found = [run.found_at for run in gaining if run.found_at]
        cells = (
            sum(run.ever_missed for run in without),
            sum(run.ordinary_ever_missed for run in without),
            sum(run.ever_missed for run in gaining),
            len(found),
            f"{np.median(found):,.0f}" if found else "",
        )
        print(f"| {name} |", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
