"""Times every feature through every interface that has it, beside a peer or a floor. The worst ratio comes first.

python -m benchmarks.features [--features plain text ...] [--interfaces Python HTTP ...] [--widths narrow]

The tables are simulated. A peer always gets the plain columns and a 0/1 label, so a ratio shows what a feature adds.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from scripts.harness import Broker
from scripts.local_kafka import LocalKafka

from ..speed import Bench
from ..tables import print_markdown
from . import commands, python, server, topics
from .cases import FEATURES, SIZES, WIDTHS, Case, Feature, Timing, plain_table

_PEERS = commands.PEERS | python.PEERS | server.PEERS | topics.PEERS
Ratios = dict[tuple[str, str], dict[tuple[str, str], float]]  # by work and feature, and then by width and size


@contextmanager
def _prepared(feature: Feature, plain: pl.DataFrame, broker: Broker) -> Iterator[Case]:
    """The feature's table, and a model of it in a temporary folder."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = dict(feature.settings)
        if feature.related:
            feature.related().write_parquet(folder / "products.parquet")
            settings["related"] = {"products": folder / "products.parquet"}
        table = feature.extend(plain)
        yield Case(feature, table, settings, folder, Bench(broker, table, folder, feature.label_delay, **settings))


def _time_peers(plain: Case, broker: Broker, interfaces: Collection[str]) -> Iterator[Timing]:
    if "command" in interfaces:
        yield from commands.time_peers(plain)
    if "Python" in interfaces:
        yield from python.time_peers(plain)
    if "HTTP" in interfaces:
        yield from server.time_peers(plain)
    if "topic" in interfaces:
        yield from topics.time_peers(plain, broker)


def _time_feature(case: Case, broker: Broker, interfaces: Collection[str]) -> Iterator[Timing]:
    is_plain = case.feature == FEATURES["plain"]
    if "command" in interfaces:
        yield from commands.time_feature(case)
        if is_plain:
            yield from commands.time_other_commands(case)
    if "Python" in interfaces:
        yield from python.time_feature(case)
    if "HTTP" in interfaces:
        yield from server.time_feature(case)
    if "topic" in interfaces:
        yield from topics.time_feature(case, broker)
        if is_plain:
            yield from topics.time_other_commands(case, broker)


def _measure(broker: Broker, options: argparse.Namespace) -> Ratios:
    ratios: Ratios = defaultdict(dict)
    for width in options.widths:
        plain = plain_table(width)
        with _prepared(FEATURES["plain"], plain, broker) as case:
            peers = {(work, size): seconds for work, size, seconds in _time_peers(case, broker, options.interfaces)}
        for name in options.features:
            interfaces = set(options.interfaces).intersection(FEATURES[name].interfaces)
            if not interfaces:
                continue
            with _prepared(FEATURES[name], plain, broker) as case:
                for work, size, seconds in _time_feature(case, broker, interfaces):
                    ratio = ratios[work, name][width, size] = seconds / peers[_PEERS[work], size]
                    print(f"{work}, {name}, {width}, {size}: {1000 * seconds:.3f} ms, {ratio:.1f}", file=sys.stderr)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--interfaces", nargs="+", choices=Feature.interfaces, default=Feature.interfaces)
    parser.add_argument("--widths", nargs="+", choices=WIDTHS, default=list(WIDTHS))
    options = parser.parse_args()
    with LocalKafka() as kafka:
        ratios = _measure(Broker(kafka.address), options)
    shapes = [(width, size) for width in options.widths for size in SIZES]
    worst_first = sorted(ratios.items(), key=lambda item: -max(item[1].values()))
    rows = (
        [work, feature, *(f"{by_shape[shape]:.1f}" if shape in by_shape else "" for shape in shapes), _PEERS[work]]
        for (work, feature), by_shape in worst_first
    )
    print_markdown(["CPU of", "with", *(f"{size}, {width}" for width, size in shapes), "over that of"], rows)


if __name__ == "__main__":
    main()
