"""Each loss on a table of counts, beside Tweedie LightGBM with hand-made features.

python -m benchmarks.counts demand.parquet    # it has the columns `label`, `event_time` and `label_time`
"""

import argparse
from pathlib import Path

from deepgbm.bootstrap.report import Observer
from deepgbm.model.losses import loss_for
from deepgbm.model.scores import score
from deepgbm.online.evaluation.retrained import retrained_lightgbm
from deepgbm.online.evaluation.run import FROZEN, LEARNER, backtest

from .hand_made import with_hand_made_features
from .peers import with_loss
from .quality import read
from .tables import print_markdown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    replay, settings = read(options.table, 1, late_labels=True)
    settings["seed"] = options.seed
    default = replay.schema.loss
    predictions = {
        f"{'By default' if name == default else '--loss'} {name}": backtest(
            with_loss(replay, name), settings, Observer()
        ).predictions[LEARNER]
        for name in dict.fromkeys((default, "poisson", "tweedie", "squared"))
    }
    peer = with_loss(with_hand_made_features(replay), "tweedie")
    predictions["Tweedie LightGBM, hand-made features"] = retrained_lightgbm(peer, Observer(), options.seed)
    predictions["By default, frozen"] = backtest(replay, settings, Observer()).predictions[FROZEN]
    predictions["Poisson LightGBM, frozen"] = retrained_lightgbm(
        with_loss(replay, "poisson"), Observer(), options.seed, times=1
    )
    labels = replay.stream.labels
    rows = []
    for name, predicted in predictions.items():
        deviance, rmse = score(loss_for("regression", "poisson"), predicted, labels).values()
        rows.append([name, f"{deviance:.2f}", f"{rmse:.2f}", f"{predicted.sum() / labels.sum():.3f}"])
    print_markdown(["", "Poisson deviance", "RMSE", "Predicted over true total"], rows)


if __name__ == "__main__":
    main()
