"""The engine of --value, --where and --derive, which tables use too."""

from ...model.data.expressions import Expression

__all__ = ["Expression"]
