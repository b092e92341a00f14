"""A stream in which only the pair of a user and an item says anything.

python -m benchmarks.pairs

1,000 users and 300 items are drawn with weights 1 / (10 + rank). Each has four standard normal factors, and the log
odds of a label are their inner product. The events come in blocks of 256.
"""

import numpy as np
import polars as pl

from deepgbm.bootstrap.report import Observer
from deepgbm.model.arrays import Array
from deepgbm.online.evaluation.replay import Replay

from .peers import replay_loss
from .quality import product
from .tables import print_markdown


def pairs(count: int, users: int, items: int, random: np.random.Generator) -> tuple[pl.DataFrame, Array]:
    """Also the true chances."""
    columns = {}
    factors = []
    for name, size in (("user", users), ("item", items)):
        weights = 1 / (10 + np.arange(size))
        drawn = random.choice(size, count, p=weights / weights.sum())
        columns[name] = [f"{name} {number}" for number in drawn]
        factors.append(random.normal(size=(size, 4))[drawn])
    chances = 1 / (1 + np.exp(-np.prod(factors, axis=0).sum(axis=1)))
    return pl.DataFrame(columns | {"label": 1 * (random.random(count) < chances)}), chances


def main() -> None:
    random = np.random.default_rng(0)
    rows = []
    plain, chances = pairs(200_000, 1000, 300, random)
    idle = {f"one of {size}": pl.Series(random.integers(size, size=len(plain))).cast(str) for size in (5, 40, 500)}
    for name, frame in (("user and item", plain), ("with three columns of noise", plain.with_columns(**idle))):
        replay = Replay.read(frame, {"label": "label"}, Observer())
        losses = [product(replay, {"without": without}, 1) for without in ([], ["catnn"], ["factors"])]
        rows.append([name, *(f"{loss:.4f}" for loss in (*losses, replay_loss(replay, chances[replay.warmup :, None])))])
    print_markdown(["log loss", "default", "without CatNN", "without the Kalman factors", "the true chances"], rows)


if __name__ == "__main__":
    main()
