"""Whether a known cause is the top reason, what reasons cost, and whether an alert rate holds day by day.

python -m benchmarks.reasons [--cost flights.parquet] [--days card_fraud.parquet]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from deepgbm.bootstrap import bootstrap
from deepgbm.learner.policy.alert_rate import AlertRate
from deepgbm.model.arrays import Array
from deepgbm.online import Predictor
from scripts.harness import Broker
from scripts.local_kafka import LocalKafka

from .fraud import HANDBOOK_WEEK, by_backtest, eight_weeks
from .speed import Bench
from .tables import print_markdown

_RATE = 0.01


def _note(words: Array, is_urgent: bool) -> str:
    text = " ".join(f"word{word}" for word in words)
    return f"{text} urgent" if is_urgent else text


def payments(count: int) -> tuple[pl.DataFrame, Array]:
    """Simulated payments, and for each the column that makes it risky, if exactly one does."""
    random = np.random.default_rng(0)
    amount = random.lognormal(3, 1, count)
    age = random.uniform(0, 1000, count)
    country = random.integers(12, size=count)
    shop = random.integers(60, size=count)
    proxy = random.random(count) < 0.03
    notes = random.integers(200, size=(count, 6))
    urgent = random.random(count) < 0.03
    risky = {
        "amount": amount > 130,
        "age": age < 30,
        "country": country == 3,
        "shop": shop < 2,
        "proxy": proxy,
        "note": urgent,
    }
    causes = np.column_stack(list(risky.values()))
    columns = {
        "id": np.arange(count),
        "amount": amount,
        "age": age,
        "noise": random.normal(size=count),
        "country": [f"country {number}" for number in country],
        "shop": [f"shop {number}" for number in shop],
        "proxy": np.where(proxy, "proxy", "direct"),
        "note": [_note(words, is_urgent) for words, is_urgent in zip(notes, urgent.tolist(), strict=True)],
        "label": random.random(count) < np.where(causes.any(axis=1), 0.7, 0.02),
    }
    return pl.DataFrame(columns), np.where(causes.sum(axis=1) == 1, np.array(list(risky))[causes.argmax(axis=1)], "")


def top_reason_share(predictor: Predictor, events: pl.DataFrame, causes: Array) -> dict[str, float]:
    amounts = predictor.predict(events.filter(causes != ""), explain=True).select("^contribution_.*$")
    names = np.array([name.removeprefix("contribution_") for name in amounts.columns])
    top = names[np.abs(amounts.to_numpy()).argmax(axis=1)]
    causes = causes[causes != ""]
    return {cause: float((top[causes == cause] == cause).mean()) for cause in np.unique(causes).tolist()}


def causes(folder: Path) -> None:
    events, known = payments(50_000)
    bootstrap(events[:30_000], label="label", id="id", out=folder / "payments")
    shares = top_reason_share(Predictor(folder / "payments"), events[30_000:], known[30_000:])
    print_markdown(["cause", *shares], [["top reason", *(f"{share:.3f}" for share in shares.values())]])


def cost(table: pl.DataFrame, folder: Path, rounds: int) -> None:
    cases = {"plain": (), "decisions": ("--alert-rate", _RATE), "reasons": ("--alert-rate", _RATE, "--explain", 3)}
    with LocalKafka() as kafka:
        bench = Bench(Broker(kafka.address), table, folder)
        runs = [
            [bench.throughput("deepgbm", len(bench.values), *flags)["CPU µs/event"] for flags in cases.values()]
            for _ in range(rounds)
        ]
    cpu = [statistics.median(by_round) for by_round in zip(*runs, strict=True)]
    print_markdown(["", *cases], [["CPU µs/event", *(f"{microseconds:.1f}" for microseconds in cpu)]])


def days(table: pl.DataFrame) -> None:
    rows = eight_weeks(table, HANDBOOK_WEEK)
    scores = by_backtest(rows, memory=True)[0][:, 0].copy()
    flagged = rows[-len(scores) :].with_columns(flagged=scores >= AlertRate(_RATE, {}).thresholds(scores))
    by_day = flagged.group_by(pl.col("event_time").dt.date(), maintain_order=True).agg(pl.col("flagged").mean())
    shares = by_day["flagged"].to_numpy()[2:]  # it warms up in what is left of its first day, and in the next
    fixed = scores >= np.quantile(scores, 1 - _RATE)
    labels = flagged["label"].to_numpy()
    precisions = (f"{labels[is_flagged].mean():.3f}" for is_flagged in (flagged["flagged"].to_numpy(), fixed))
    print_markdown(
        ["days", "least", "most", "precision", "with the best fixed threshold"],
        [[str(len(shares)), f"{shares.min():.2%}", f"{shares.max():.2%}", *precisions]],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cost", type=Path, help="a Parquet table with a 0/1 column `label`")
    parser.add_argument("--days", type=Path, help="the table of benchmarks.fraud")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        causes(Path(folder))
        if options.days:
            days(pl.read_parquet(options.days))
        if options.cost:
            cost(pl.read_parquet(options.cost), Path(folder), options.rounds)


if __name__ == "__main__":
    main()
