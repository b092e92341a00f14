"""The settings that a command or a Python call was given. Each is used, or refused by name."""

from collections.abc import Iterable, Mapping
from typing import Any

from .errors import DeepGBMError


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


class Given(dict[str, Any]):
    """Values by their settings' names.

    A flag or a keyword is meant for this very command. A file or a variable may be shared with other commands, so
    `shared` has the file or variable of each setting that came from one.
    """

    def __init__(self, values: Mapping[str, Any], shared: Mapping[str, str] | None = None) -> None:
        super().__init__(values)
        self.shared = dict(shared or {})

    def asks_for(self, name: str) -> bool:
        """Whether the setting is given, and neither empty nor off: --no-corrections asks for nothing."""
        value = self.get(name)
        if isinstance(value, str | tuple | list):
            return bool(value)
        return value is not None and value is not False

    def flags_among(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that a flag or a keyword asks for."""
        return [name for name in names if self.asks_for(name) and name not in self.shared]

    def refuse_flags(self, names: Iterable[str], reason: str) -> None:
        """Refuse any of `names` that a flag asks for. Shared ones are left to the commands that they are meant for."""
        self.refuse(self.flags_among(names), reason)

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Refuse any of `names` that is asked for, wherever it comes from: it would be wrong to go on without it.

        `reason` goes on from the flag: "needs --labels".
        """
        for name in filter(self.asks_for, names):
            source = f" (set by {self.shared[name]})" if name in self.shared else ""
            raise DeepGBMError(f"{flag_of(name)}{source} {reason}")
