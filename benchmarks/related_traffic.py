"""Two related topics for the chaos run: views, which add up, and users, a compacted lookup with tombstones."""

import json
import math
import random
from collections import Counter
from typing import Any

from deepgbm.learner.related import Related
from deepgbm.model.arrays import copied, section
from deepgbm.model.features.entities.activity_rows import LONG_COUNT
from deepgbm.model.features.related.related_features import RelatedFeatures
from deepgbm.store.directory import VersionStore
from scripts.harness import Broker

USERS = 500
_TABLE_START = 1_700_000_000
# Every streamed view has this time, long after the table's. So nothing decays, and a user's count is exact.
_VIEWED_AT = 1_750_000_000


class RelatedTraffic:
    def __init__(self, broker: Broker, partitions: int, seed: int) -> None:
        self.topics = {"views": broker.topic(partitions), "users": broker.topic(partitions, cleanup_policy="compact")}
        self._random = random.Random(seed)
        self._known_users = set(range(USERS))

    @property
    def flags(self) -> list[str]:
        return [f"--related={name}={topic}" for name, topic in self.topics.items()]

    def tables(self) -> dict[str, list[dict[str, Any]]]:
        """For the bootstrap. The label rises with a user's number, of which each table tells a part."""
        views = [self._view(_TABLE_START - 3000 + number // 2) for number in range(12_000)]
        return {"views": views, "users": [self._user(user) for user in range(USERS)]}

    def _view(self, at: int) -> dict[str, Any]:
        user = self._random.randrange(USERS)
        return {"at": at, "user": f"u{user}", "seconds": user % 250 // 5 + self._random.random()}

    def _user(self, user: int) -> dict[str, Any]:
        return {"user": f"u{user}", "level": user // 250}

    def require_use(self, model: str) -> None:
        """Raise if the bootstrap has left a source out, since its topic would never be read."""
        used = {source.name for source in VersionStore(model).header(1).origin.schema.related}
        if used != self.topics.keys():
            raise RuntimeError(f"the model has features only of {sorted(used)}; try another --seed")

    def send(self, producer: Any, count: int) -> None:
        """Mostly views, a few of them broken, and some changes of users."""
        for kind in self._random.choices(("view", "broken", "update", "delete"), (950, 1, 40, 9), k=count):
            user = self._random.randrange(USERS)
            if kind == "view":
                producer.produce(self.topics["views"], json.dumps(self._view(_VIEWED_AT)))
            elif kind == "broken":
                producer.produce(self.topics["views"], b'{"user": ')
            elif kind == "update":
                producer.produce(self.topics["users"], json.dumps(self._user(user)), f"u{user}")
                self._known_users.add(user)
            else:
                producer.produce(self.topics["users"], None, f"u{user}")
                self._known_users.discard(user)

    def miscounted(self, broker: Broker, model: str) -> int:
        """By how many views and users the tables of the model's last version differ from the topics."""
        version = VersionStore(model).latest()
        features = RelatedFeatures.restore(version.header.origin.schema, copied(section(version.arrays, Related.name)))
        features.advance(math.inf)
        counts = {name: source.tables[0].state()["values"][:, LONG_COUNT] for name, source in features.sources.items()}
        values = (record.value() for record in broker.read(self.topics["views"]))
        viewed = Counter(json.loads(value)["user"] for value in values if value.endswith(b"}"))
        expected = sorted(viewed[f"u{user}"] for user in range(USERS))
        views = sum(abs(round(found) - count) for found, count in zip(sorted(counts["views"]), expected, strict=True))
        return views + abs(int((counts["users"] > 0).sum()) - len(self._known_users))
