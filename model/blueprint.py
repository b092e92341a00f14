"""What is settled about a model before it has learned anything."""

from dataclasses import asdict, dataclass
from typing import Any

import msgspec

from .data.schema import Schema
from .settings import ModelSettings
from .task import Task


@dataclass
class Blueprint:
    """A model's encoders and parts share one, so they all see the online settings that `run` changes."""

    schema: Schema
    settings: ModelSettings
    task: Task

    def describe(self) -> dict[str, Any]:
        schema = msgspec.to_builtins(self.schema)
        return {"schema": schema, "settings": self.settings.model_dump(), "task": asdict(self.task)}

    @classmethod
    def restore(cls, description: dict[str, Any]) -> "Blueprint":
        schema = msgspec.convert(description["schema"], Schema)
        return cls(schema, ModelSettings.parse(description["settings"]), Task(**description["task"]))
