"""Gives arrays their later names."""

from ...model.arrays import State


def renamed(arrays: State, prefixes: dict[str, str]) -> State:
    """The same arrays, where a name that begins with an old prefix has the new one. The first that fits counts."""

    def later(name: str) -> str:
        for old, new in prefixes.items():
            if name.startswith(old):
                return new + name.removeprefix(old)
        return name

    return {later(name): array for name, array in arrays.items()}
