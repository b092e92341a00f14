"""Whether a command was given the topics of a model's related sources."""

from collections.abc import Collection

from ...model.data.schema import Schema
from ...model.errors import DeepGBMError


def require_topics(schema: Schema, given: Collection[str]) -> None:
    """Refuse to go on without a source that changes. One whose table had no times is served from the model's copy."""
    for source in schema.related:
        if not (source.is_static or source.name in given):
            raise DeepGBMError(
                f"the model needs the related source {source.name!r}; give --related {source.name}=TOPIC. "
                "`deepgbm feed` sends a table to a topic"
            )
