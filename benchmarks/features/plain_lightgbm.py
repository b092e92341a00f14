"""LightGBM with its defaults, as a script of a user's would run it. It is the peer of the commands.

python -m benchmarks.features.plain_lightgbm train|predict TABLE MODEL
"""

import sys

import lightgbm
import numpy as np
import polars as pl


def as_numbers(table: pl.DataFrame) -> np.ndarray:
    """The features. The simulated categories are numerals, and so their own codes."""
    return table.drop("label", strict=False).cast(pl.Float32).to_numpy()


def train(table: pl.DataFrame) -> lightgbm.Booster:
    categorical = [place for place, kind in enumerate(table.dtypes) if kind == pl.String]
    data = lightgbm.Dataset(as_numbers(table), table["label"].to_numpy(), categorical_feature=categorical)
    return lightgbm.train({"objective": "binary", "verbosity": -1}, data)


if __name__ == "__main__":
    action, path, model = sys.argv[1:]
    if action == "train":
        train(pl.read_parquet(path)).save_model(model)
    else:
        predictions = lightgbm.Booster(model_file=model).predict(as_numbers(pl.read_parquet(path)))
        pl.DataFrame({"prediction": predictions}).write_csv(sys.stdout)
