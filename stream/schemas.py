"""Waits for the schema registry, beside the event loop. A registry that is down is never a record's fault."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..model.data.schema import Schema
from ..model.errors import DeepGBMError, RegistryError
from ..online.records.codecs.codec import Outputs, Write
from ..online.records.codecs.formats import Formats
from .monitoring.health import Health

log = logging.getLogger(__name__)
T = TypeVar("T")
_RETRY_SECONDS = 1.0  # shorter goes on sooner after an outage, and loads a failing registry


class Schemas:
    def __init__(self, formats: Formats, health: Health, gives_up: Callable[[], bool] = lambda: False) -> None:
        self._formats = formats
        self._health = health
        self._gives_up = gives_up

    async def fetch_for(self, records: Sequence[Any]) -> None:
        """Fetch the schemas that these records name and that are not yet known."""
        if prefixes := self._formats.unresolved(records):
            await self._answer(lambda: self._formats.resolve(prefixes))

    async def writer(self, name: str, topic: str, schema: Schema, quantiles: bool) -> Write:
        """What encodes predictions for `topic` in the format `name`. The first call may ask the registry."""
        wanted = name, topic, Outputs(schema.task == "multiclass", quantiles)
        if self._formats.has_writer(*wanted):
            return self._formats.writer(*wanted)
        return await self._answer(lambda: self._formats.writer(*wanted))

    async def _answer(self, ask: Callable[[], T]) -> T:
        """Call `ask` on a thread, again and again until the registry answers or `gives_up` says to stop."""
        told = ""
        while True:
            try:
                with self._health.attempt("registry", "the schema registry does not answer"):
                    return await asyncio.to_thread(ask)
            except RegistryError as error:
                if self._gives_up():
                    raise DeepGBMError(str(error)) from None
                if str(error) != told:
                    told = str(error)
                    log.warning("%s; waiting for it", told)
            await asyncio.sleep(_RETRY_SECONDS)
