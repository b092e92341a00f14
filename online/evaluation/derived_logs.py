"""Makes a log of choices fit a model with derived columns, so that its requests can be put to that model."""

from dataclasses import replace

import msgspec
import polars as pl

from ...bootstrap.tables.table import Table
from ...model.data import choices
from ...model.data.derivations import Derivations, sources_of
from ...model.data.json_objects import parse_object
from ...model.data.schema import Schema
from ...model.errors import DeepGBMError
from ..records.codecs.json import encode_event
from ..records.events import EventDecoder


def with_derived_requests(log: Table, schema: Schema, derivations: Derivations) -> Table:
    """`log`, with the derived columns that it lacks in each logged request. It has the others from the server."""
    if choices.REQUEST not in log.frame.columns:
        _refuse_mixed_sources(schema, derivations)
        return log
    lacking = tuple(derivation for derivation in derivations if derivation.name not in log.frame.columns)
    if not lacking:
        return log
    decoder = EventDecoder(msgspec.structs.replace(schema, derived=lacking))
    requests = []
    for place, text in zip(log.places, log.column(choices.REQUEST), strict=True):
        try:
            requests.append(text and encode_event(decoder.shaped(parse_object(text.encode()))).decode())
        except ValueError as error:
            raise DeepGBMError(f"row {place + 1:,} of the log: {choices.REQUEST!r}: {error}") from None
    return replace(log, frame=log.frame.with_columns(pl.Series(choices.REQUEST, requests, pl.String)))


def _refuse_mixed_sources(schema: Schema, derivations: Derivations) -> None:
    """Refuse a feature that is derived from both a request and a candidate, for a log that has no whole requests.

    Every candidate in such a log is offered to every request, and would bring its value for another request along.
    """
    computed_only = {each.name for each in derivations if each.name not in each.sources}
    for derivation in derivations:
        if schema.present_name(derivation.name) not in schema.feature_columns:
            continue
        fields = sources_of([derivation.name], derivations) - computed_only
        are_of_candidate = {schema.present_name(field) in schema.candidates for field in fields}
        if are_of_candidate == {True, False}:
            raise DeepGBMError(
                f"--derive {derivation.name} reads both a request's fields and a candidate's, and this log has no "
                "whole requests; evaluate on a log that /choose has written"
            )
