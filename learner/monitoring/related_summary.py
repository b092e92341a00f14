"""What `deepgbm status` says of a model's related sources: what is kept of each, and what it gives the model."""

from typing import Any

from ...model.arrays import section
from ...model.model import Model
from ...store.version import Version
from ..related import Related

_NAMED_FEATURES = 3  # of a source in the text, the most used. The entry's `features` has them all


def related_summary(version: Version, model: Model) -> dict[str, Any]:
    """The entry `related`, with an item for each source. A model without any has no such entry."""
    features = Related.restore(model.schema, section(version.arrays, Related.name))
    if features is None:
        return {}
    importance = model.importance()
    entries = []
    for name, state in features.sources.items():
        source = state.source
        shares = {feature.name: importance.get(feature.name, 0.0) for feature in source.features}
        shares = dict(sorted(shares.items(), key=lambda pair: -pair[1]))
        keys = {"+".join(table.aggregate.key): table.size for table in state.tables}
        kept_bytes = sum(table.size * table.bytes_per_key for table in state.tables)
        kind = "lookup" if source.is_lookup else "activity"
        text = (
            f"{name}: {kind} by {', '.join(f'{key} ({count:,} keys)' for key, count in keys.items())}, "
            f"in {kept_bytes / 1e6:,.1f} MB. It has {sum(shares.values()):.0%} of the trees' gain, "
            f"most in {'; '.join(list(shares)[:_NAMED_FEATURES])}"
        )
        entries.append(
            {"name": name, "kind": kind, "keys": keys, "bytes": kept_bytes, "features": shares, "text": text}
        )
    return {"related": entries}
