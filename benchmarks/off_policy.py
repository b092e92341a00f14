"""Checks `deepgbm evaluate`: how often its intervals cover the truth, and whether Open Bandit Pipeline agrees.

python -m benchmarks.off_policy [--seeds 100] [--obp]

--obp needs that package, whose sample is of the Open Bandit Dataset: pip install --no-deps obp
"""

import argparse
import tempfile
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from deepgbm.bootstrap import bootstrap
from deepgbm.bootstrap.settings import TableSettings
from deepgbm.bootstrap.tables.source import read_table
from deepgbm.learner.settings import ChoiceSettings
from deepgbm.model.arrays import Array
from deepgbm.online import Predictor
from deepgbm.online.chooser import Chooser
from deepgbm.online.evaluation.logged_choices import evaluate
from deepgbm.online.evaluation.off_policy import Shown, estimate
from deepgbm.online.evaluation.settings import EvaluateSettings
from deepgbm.online.predictor import session_of
from deepgbm.online.session import Session
from examples.worlds import SIMULATED, World

from .tables import print_markdown

_REQUESTS = 5000


def trained(rows: Any, **columns: Any) -> Session:
    with tempfile.TemporaryDirectory() as folder:
        bootstrap(rows, out=Path(folder, "model"), **columns)
        return session_of(Predictor(Path(folder, "model")))


def policy(session: Session, requests: list[Any], **settings: Any) -> tuple[Array, Array]:
    """Each request's rankings [requests, rankings, slots], and its predictions [requests, candidates]."""
    chooser = Chooser(session.schema, ChoiceSettings(**settings))
    ranked = [chooser.rank(session, chooser.decode(request)) for request in requests]
    return np.array([answer.rankings[1:] for answer in ranked]), np.array([answer.predictions for answer in ranked])


def coverage(world: World, old: Array, new: Array, predictions: Array, seeds: int) -> list[str]:
    """Each seed draws requests from the world's first, the choices of `old` for them, and their outcomes."""
    chances = world.chances[: len(old)]
    worths = np.ones(chances.shape) if world.worths is None else world.worths[: len(old)]
    pool = np.arange(len(old))[:, None, None]
    truth = ((chances * worths)[pool, new] @ world.seen).mean()
    anew = (predictions * worths)[pool, new].mean(axis=1)
    told = []
    for random in map(np.random.default_rng, range(seeds)):
        asked = random.integers(len(old), size=_REQUESTS)
        chosen = old[asked, random.integers(old.shape[1], size=_REQUESTS)]
        shares = [(rankings[asked] == chosen[:, None]).mean(axis=1) for rankings in (new, old)]
        at = asked[:, None], chosen
        gains = (random.random(chosen.shape) < chances[at] * world.seen) * worths[at]
        given = [*np.indices(chosen.shape), gains, shares[0] / shares[1], (predictions * worths)[at], anew[asked]]
        found = estimate(Shown(*(array.ravel() for array in given)))
        if found.self_normalised and found.doubly_robust:
            told.append(
                [interval.low <= truth <= interval.high for interval in (found.self_normalised, found.doubly_robust)]
            )
            told[-1].append((found.doubly_robust.high - found.doubly_robust.low) / 2 / truth)
    plain, robust, width = np.mean(told, axis=0) if told else [np.nan] * 3
    return [f"{len(told)} of {seeds}", *(f"{share:.0%}" if told else "" for share in (plain, robust, width))]


def simulated(seeds: int) -> list[list[str]]:
    rows = []
    for name, make in SIMULATED.items():
        world = make(0)
        session = trained(world.log, **world.columns)
        requests = world.requests[:2000]
        asked = {"top": world.top, "value": world.value}
        count = world.chances.shape[1]
        default, predictions = policy(session, requests, **asked)
        turns = (np.arange(count)[:, None] + np.arange(world.top)) % count
        uniform = np.tile(turns, (len(requests), 1, 1))
        other = "prediction * " + ("price" if name == "shop" else "fee")
        cases = {
            ("uniform", "the default"): (uniform, default),
            ("the default", "`--explore 0`"): (default, policy(session, requests, **asked, explore=0)[0]),
            ("the default", f"`{other}`"): (default, policy(session, requests, top=world.top, value=other)[0]),
        }
        rows += [[name, *case, *coverage(world, old, new, predictions, seeds)] for case, (old, new) in cases.items()]
    return rows


def against_obp() -> list[list[str]]:
    """The model is from the sample's Thompson sampling, and the log is its uniform one. Slots are added up."""
    from obp.ope import SelfNormalizedDoublyRobust, SelfNormalizedInverseProbabilityWeighting  # pyright: ignore

    names = ["item_id", "position", "click", "propensity_score", *(f"user_feature_{n}" for n in range(4))]
    past, log = (
        pl.read_csv(str(files("obp") / f"dataset/obd/{logged_by}/men/men.csv"), columns=names)
        for logged_by in ("bts", "random")
    )
    session = trained(past.drop("propensity_score"), label="click", candidate=["item_id"], position="position")
    ours = evaluate(session, read_table(log, TableSettings()), ChoiceSettings(), EvaluateSettings(propensity=names[3]))
    items = log["item_id"].unique(maintain_order=True).to_list()
    contexts = log.select(names[4:]).iter_rows(named=True)
    rankings, predictions = policy(
        session, [context | {"candidates": [{"item_id": n} for n in items]} for context in contexts], top=3
    )
    theirs = np.zeros(2)
    for slot in range(3):
        in_slot = (log["position"] == slot + 1).to_numpy()
        given = {
            "reward": log["click"].to_numpy()[in_slot],
            "action": np.array([*map(items.index, log["item_id"].filter(in_slot))]),
            "pscore": log["propensity_score"].to_numpy()[in_slot],
            "action_dist": (rankings[in_slot, :, slot, None] == np.arange(len(items))).mean(axis=1)[:, :, None],
            "estimated_rewards_by_reg_model": predictions[in_slot, :, None],
        }
        kinds = SelfNormalizedInverseProbabilityWeighting, SelfNormalizedDoublyRobust
        theirs += [kind().estimate_policy_value(**given) for kind in kinds]
    found = {"Self-normalised": ours.self_normalised, "Doubly robust": ours.doubly_robust}
    return [
        [name, f"{estimated.gain:.5f}" if estimated else str(ours.cannot_tell), f"{other:.5f}"]
        for (name, estimated), other in zip(found.items(), theirs, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--obp", action="store_true")
    options = parser.parse_args()
    titles = [
        "World",
        "Logged by",
        "Evaluated",
        "It tells",
        "Self-normalised covers",
        "Doubly robust covers",
        "Half its width",
    ]
    print_markdown(titles, simulated(options.seeds))
    if options.obp:
        print_markdown(["Clicks for each request", "deepgbm evaluate", "Open Bandit Pipeline"], against_obp())


if __name__ == "__main__":
    main()
