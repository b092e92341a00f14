"""What is settled about a model before it has learned anything: its columns, its settings and its task."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import msgspec

from .data.schema import Schema
from .settings import ModelSettings
from .task import Task, monotone_directions


@dataclass
class Blueprint:
    """A model's encoders and parts share one, so they all see the online settings that `run` changes."""

    schema: Schema
    settings: ModelSettings
    task: Task

    def describe(self) -> dict[str, Any]:
        """As plain data, for a version's manifest."""
        schema = msgspec.to_builtins(self.schema)
        return {"schema": schema, "settings": self.settings.model_dump(), "task": asdict(self.task)}

    @classmethod
    def restore(cls, description: dict[str, Any]) -> "Blueprint":
        """From what `describe` gave."""
        schema = msgspec.convert(description["schema"], Schema)
        return cls(schema, ModelSettings.parse(description["settings"]), Task(**description["task"]))

    def with_schema(self, schema: Schema) -> "Blueprint":
        """A copy for other columns or more classes. The task keeps its scales."""
        outputs = len(schema.classes) if self.task.outputs > 1 else 1
        task = replace(self.task, outputs=outputs, directions=monotone_directions(schema))
        return Blueprint(schema, self.settings, task)
