"""Everything that knows of Kafka. Only the names below are public."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from .clients import Message, Producer, Subscriber

__all__ = ["Message", "Producer", "Subscriber"]
__getattr__, __dir__, _ = lazy_loader.attach(__name__, submod_attrs={"clients": ["Message", "Producer", "Subscriber"]})
