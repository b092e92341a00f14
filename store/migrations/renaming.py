"""Gives arrays their later names."""

from ...model.arrays import State


def renamed(arrays: State, prefixes: dict[str, str]) -> State:
    """Each name has the first of `prefixes` that it begins with replaced."""

    def later(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)

    return {later(name): array for name, array in arrays.items()}
