"""Everything that knows of Kafka. Only the names below are public."""

from typing import TYPE_CHECKING

from ..model.lazy import lazy_exports

if TYPE_CHECKING:
    from .clients import Message, Producer, Subscriber

__all__ = ["Message", "Producer", "Subscriber"]
__getattr__ = lazy_exports(__name__, Message="clients", Producer="clients", Subscriber="clients")
