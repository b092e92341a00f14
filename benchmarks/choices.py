"""Regret in simulated worlds and on tables of classes, beside Vowpal Wabbit at its best setting in hindsight.

python -m benchmarks.choices shop prices letter.csv.gz shuttle.csv.gz [--seeds 3] [--ablation]
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from deepgbm.bootstrap import bootstrap
from deepgbm.model.arrays import Array
from deepgbm.online import OnlineModel
from examples import worlds
from examples.worlds import SIMULATED, Row, World

from .tables import print_markdown

ABLATIONS: dict[str, dict[str, Any]] = {
    "exploration": {"explore": 0},
    "the interactions": {"without": ["interactions"]},
    "DeepGBM": {"without": ["gbdt2nn", "catnn"]},
    "the trees": {"without": ["teacher"]},
}


def play(world: World, explore: float = 1.0, **settings: Any) -> Array:
    with tempfile.TemporaryDirectory() as folder:
        bootstrap(world.log, out=Path(folder, "model"), seed=world.seed, **world.columns, **settings)
        model = OnlineModel(Path(folder, "model"))

    def choose(first: int, requests: list[Row]) -> list[list[int]]:
        named = [request | {"id": number} for number, request in enumerate(requests, first)]
        answers = model.choose(named, world.top, world.value, explore=explore)
        return [[chosen["index"] for chosen in answer["chosen"]] for answer in answers]

    return world.play(choose, model.learn)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("worlds", nargs="+", help="shop, prices, or a table with a column `label`")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--ablation", nargs="*", choices=ABLATIONS, help="by default all")
    options = parser.parse_args()
    rows = []
    variants = {
        f"Without {name}": ABLATIONS[name] for name in (ABLATIONS if options.ablation == [] else options.ablation or ())
    }
    variants = {"deepgbm-stream": {}} | variants
    for name in options.worlds:
        regrets = []
        for seed in range(options.seeds):
            world = SIMULATED[name](seed) if name in SIMULATED else worlds.classes(Path(name), seed)
            regrets.append([world.regret(play(world, **settings)) for settings in variants.values()])
            if options.peer:
                from .vowpal_choices import regrets as of_vowpal_wabbit

                regrets[-1].append(min(of_vowpal_wabbit(world).values()))
            print(name, seed, *(f"{regret:.4f}" for regret in regrets[-1]), file=sys.stderr)
        rows.append(
            [
                Path(name).name.partition(".")[0],
                *(f"{statistics.mean(by_seed):.4f}" for by_seed in zip(*regrets, strict=True)),
            ]
        )
    peers = ["Vowpal Wabbit"] if options.peer else []
    print_markdown(["Regret", *variants, *peers], rows)


if __name__ == "__main__":
    main()
