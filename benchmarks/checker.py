"""Judges a run from the outside. It reads Kafka through librdkafka and imports nothing of the product."""

import json
import subprocess
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from scripts.harness import DEEPGBM, Broker


@dataclass(frozen=True)
class Verdict:
    events: int
    lost: int  # labelled events that were not learned
    learned_twice: int
    checksum_matches: bool  # for the events and for their corrections, so a loss cannot hide behind a duplicate
    unpredicted: int
    duplicate_predictions: int
    missing_dead_letters: int
    unscored: int = 0  # by the scorers, which publish at least once
    scored_again: int = 0
    related_miscounted: int = 0  # records of related topics that were lost or counted twice

    def holds(self, exactly_once: bool) -> bool:
        faults = self.lost + self.learned_twice + self.unpredicted + self.missing_dead_letters + self.unscored
        faults += self.related_miscounted
        return self.checksum_matches and not faults and not (exactly_once and self.duplicate_predictions)


def versions(model: str) -> list[dict[str, Any]]:
    return json.loads(subprocess.run([*DEEPGBM, "versions", model, "--json"], capture_output=True, check=True).stdout)


def _answered(broker: Broker, topic: str) -> Counter[tuple[int, int]]:
    sources = (json.loads(record.value())["source"] for record in broker.read(topic))
    return Counter((source["partition"], source["offset"]) for source in sources)


def _is_broken(record: Any) -> bool:
    return record.value() is not None and not record.value().endswith(b"}")


def check(
    broker: Broker,
    model: str,
    events: str,
    predictions: str,
    labels: str | None = None,
    scores: str | None = None,
    related: Mapping[str, str] | None = None,
) -> Verdict:
    """Events and labels are objects with `id` and `label`. Anything else should be a dead letter.

    `related` are topics by their sources' names. Each of their offsets must be counted once, under some outcome.
    """
    labelled: dict[str, set[int]] = defaultdict(set)
    for late in (json.loads(record.value()) for record in (broker.read(labels) if labels else ())):
        labelled[late["id"]].add(late["label"])
    good = set()
    bad = set()
    expected = 0
    checksum = 0
    of_corrections = 0
    for record in broker.read(events):
        partition, offset = place = record.partition(), record.offset()
        try:
            event = json.loads(record.value())
        except ValueError:
            bad.add((events, *place))
            continue
        good.add(place)
        if "label" in event or event["id"] in labelled:
            expected += 1
            term = (partition + 1) * (offset + 1) ** 2
            checksum += term
            if len(labelled.get(event["id"], ())) > 1:
                of_corrections += term

    predicted = _answered(broker, predictions)
    scored = _answered(broker, scores) if scores else Counter(good)
    notes = (dict(record.headers()) for record in broker.read(f"{events}.dead-letters"))
    lettered = {
        (note["deepgbm-topic"].decode(), int(note["deepgbm-partition"]), int(note["deepgbm-offset"])) for note in notes
    }
    last = versions(model)[-1]
    miscounted = 0
    for name, topic in (related or {}).items():
        miscounted += abs(sum(last["related"][name]["outcomes"].values()) - sum(broker.ends(topic)))
        bad |= {(topic, record.partition(), record.offset()) for record in broker.read(topic) if _is_broken(record)}
    return Verdict(
        events=len(good),
        lost=max(0, expected - last["events_learned"]),
        learned_twice=max(0, last["events_learned"] - expected),
        checksum_matches=(last["learned_checksum"], last["corrected_checksum"])
        == (checksum % 2**64, of_corrections % 2**64),
        unpredicted=len(good - predicted.keys()),
        duplicate_predictions=predicted.total() - len(predicted),
        missing_dead_letters=len(bad - lettered),
        unscored=len(good - scored.keys()),
        scored_again=scored.total() - len(scored),
        related_miscounted=miscounted,
    )
