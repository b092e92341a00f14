"""The loss after columns are added to a running model, beside doing nothing and beside a new bootstrap.

python -m benchmarks.columns simulated flights.parquet [--seeds 3]

A model learns a stream without some columns. Then they begin to come, and `deepgbm columns` adds them. 7,000 events
later a second model is bootstrapped on all the history, in which they are missing at first. Each then predicts the next
events, one by one, and learns them.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from deepgbm.bootstrap import bootstrap
from deepgbm.online import OnlineModel
from deepgbm.store.directory import VersionStore
from deepgbm.store.models import model_of

from .tables import print_markdown

_TABLE = 20_000
_BEFORE = 20_000
_AFTER = 7000
_SCORED = 5000
_ENDS = np.cumsum([_TABLE, _BEFORE, _AFTER, _SCORED]).tolist()


def simulated(seed: int) -> pl.DataFrame:
    """Purchases by 1,500 customers. The coupon and the rating are the columns that come later."""
    random = np.random.default_rng(seed)
    count = _ENDS[-1]
    customer, shop, coupon = (random.integers(size, size=count) for size in (1500, 30, 6))
    price = random.lognormal(3, 0.6, count)
    rating = random.uniform(1, 5, count)
    score = random.normal(0, 1, 1500)[customer] + random.normal(0, 0.5, 30)[shop] - 1.2 * (np.log(price) - 3)
    score += random.normal(0, 0.6, 6)[coupon] + 0.5 * (rating - 3) - 1
    names = {"customer": customer, "shop": shop, "coupon": coupon}
    columns = {name: [f"{name} {number}" for number in numbers] for name, numbers in names.items()}
    label = (random.random(count) < 1 / (1 + np.exp(-score))).astype(int)
    return pl.DataFrame(columns | {"price": price, "rating": rating, "label": label})


def most_useful(table: pl.DataFrame, folder: Path) -> list[str]:
    bootstrap(table[:_TABLE], label="label", out=folder)
    return [name for name in model_of(VersionStore(folder).latest()).importance() if name in table.columns][:2]


def losses(table: pl.DataFrame, withheld: list[str], folder: Path, seed: int) -> list[float]:
    first, before, after, scored = (table[start:end] for start, end in zip([0, *_ENDS], _ENDS, strict=False))

    def made(name: str, rows: pl.DataFrame) -> OnlineModel:
        bootstrap(rows, label="label", out=folder / name, seed=seed)
        return OnlineModel(folder / name)

    def loss(model: OnlineModel) -> float:
        chances = model.learn(scored)["prediction"].to_numpy()
        return float(-np.log(np.where(scored["label"].to_numpy() == 1, chances, 1 - chances)).mean())

    unchanged = made("unchanged", first.drop(withheld))
    unchanged.learn(before.drop(withheld))
    unchanged.save(folder / "changed")
    roles = [f"{name}:{'numeric' if table[name].dtype.is_numeric() else 'categorical'}" for name in withheld]
    changed = OnlineModel(folder / "changed")
    changed.change_columns(add=roles)
    for model in (changed, unchanged):
        model.learn(after)
    history = pl.concat([first.drop(withheld), before.drop(withheld), after], how="diagonal")
    return [*map(loss, (changed, made("history", history), unchanged, made("always", table[: _ENDS[2]])))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", help="simulated, or a Parquet table with a binary `label`")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    rows = []
    for name in options.tables:
        found = []
        withheld = ["coupon", "rating"] if name == "simulated" else []
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as folder:
                table = simulated(seed) if name == "simulated" else pl.read_parquet(name)
                withheld = withheld or most_useful(table, Path(folder, "all"))
                found.append(losses(table, withheld, Path(folder), seed))
        means = np.mean(found, axis=0)
        rows.append(
            [
                Path(name).stem,
                ", ".join(withheld),
                *(f"{mean_loss:.4f}" for mean_loss in means),
                f"{means[0] / means[1]:.3f}",
            ]
        )
    titles = [
        "Log loss",
        "added",
        "`columns`",
        "bootstrap on all history",
        "no change",
        "had they always come",
        "ratio",
    ]
    print_markdown(titles, rows)


if __name__ == "__main__":
    main()
