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
_RETRY_SECONDS = 1.0


class Schemas:
    def __init__(self, formats: Formats, health: Health, gives_up: Callable[[], bool] = lambda: False) -> None:
        self._formats, self._health, self._gives_up = formats, health, gives_up

    async def fetch_for(self, records: Sequence[Any]) -> None:
        if prefixes := self._formats.unresolved(records):
            await self._answer(lambda: self._formats.resolve(prefixes))

    async def writer(self, name: str, topic: str, schema: Schema, quantiles: bool) -> Write:
        wanted = name, topic, Outputs(schema.task == "multiclass", quantiles)
        if self._formats.has_writer(*wanted):
            return self._formats.writer(*wanted)
        return await self._answer(lambda: self._formats.writer(*wanted))

    async def _answer(self, ask: Callable[[], T]) -> T:
        told = ""
        while True:
            try:
                with self._health.attempt("registry", "the schema registry does not answer"):
                    return await asyncio.to_thread(ask)
            except RegistryError as error:
                if self._gives_up():
                    raise DeepGBMError(str(error)) from None
                if str(error) != told:
                    log.warning("%s; waiting for it", told := str(error))
            await asyncio.sleep(_RETRY_SECONDS)
