"""`deepgbm forget` on a model directory: first a request that the learner answers, and then every earlier version.

The erasure is noted in the directory until all of that is done. Meanwhile no earlier version can be brought back, and
the next `forget` finishes one that was cut short.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ..model.data.reading import category_hashes, speller
from ..model.data.schema import Schema
from ..model.data.values import id_hashes, shown
from ..model.erasure import Erasure
from ..model.errors import DamagedVersionError, DeepGBMError, MissingVersionError
from ..store import erasures
from ..store.chunks import Form
from ..store.deltas import delete_deltas
from ..store.directory import VersionStore
from ..store.manifest import Manifest
from ..store.requests import new_request
from ..store.version import Header, Origin, Version
from .erased_version import erased_version
from .requests import submit

log = logging.getLogger(__name__)


def forget(store: VersionStore, values: Mapping[str, Sequence[Any]]) -> tuple[Header, int]:
    """Erase the `values`, by their columns. Returns the new version's header, and how many older were rewritten."""
    erasures.note(store, erasure_of(values, list(_schemas(store))))
    unfinished = erasures.unfinished(store)
    erasure = Erasure()
    for one in unfinished.values():
        erasure |= one

    request = new_request("forget")
    answer = submit(store, request, erasure)
    if answer.reason == "refused":
        raise DeepGBMError("the learner refused the request to forget; its log says why")
    earlier = [number for number in store.numbers() if number < answer.version]
    for number in reversed(earlier):
        _rewrite(store, number, erasure, answer.progress.erasures)
    _delete_unnamed_files(store)
    erasures.finish(store, unfinished)
    return answer, len(earlier)


def erasure_of(values: Mapping[str, Sequence[Any]], schemas: Sequence[Schema]) -> Erasure:
    """The hashes that any of `schemas` gives the values. It refuses a column under whose values nothing is kept."""
    categories: set[int] = set()
    ids: set[int] = set()
    for name, raw in values.items():
        knowing = [schema for schema in schemas if schema.present_name(name) in schema.columns]
        if not knowing and (related_columns := _related_categories(schemas, name)):
            for schema, column in related_columns:
                categories.update(_category_hashes(schema, column, raw))
            continue
        if not knowing:
            raise DeepGBMError(f"the model has no column {shown(name)}")
        if not any(_is_key(schema, schema.present_name(name)) for schema in knowing):
            raise DeepGBMError(f"nothing is kept under the values of {shown(name)}, as it is no category, key or id")
        names = {name}.union(*(_all_names(schema, name) for schema in knowing))
        for schema in schemas:
            for column in {schema.present_name(other) for other in names} & schema.columns:
                categories.update(_category_hashes(schema, column, raw))
                if column == schema.id:
                    ids.update(id_hashes(raw, speller(schema)).tolist())
    return Erasure(frozenset(categories), frozenset(ids))


def _related_categories(schemas: Sequence[Schema], name: str) -> list[tuple[Schema, str]]:
    """The related sources' categories that go by `name`, as `customer` or `orders.customer`, with their schemas."""
    found = []
    for schema in schemas:
        for source in schema.related:
            columns = [column for column in source.schema.categorical if name in (column, f"{source.name}.{column}")]
            found += [(source.schema, column) for column in columns]
    return found


def _is_key(schema: Schema, column: str) -> bool:
    """An ignored column counts, since it may be a category that was dropped."""
    return column in (*schema.categorical, *schema.join_columns, *schema.ignored, schema.id)


def _all_names(schema: Schema, name: str) -> tuple[str, ...]:
    column = schema.present_name(name)
    return column, *schema.former_names.get(column, ())


def _category_hashes(schema: Schema, column: str, values: Sequence[Any]) -> list[int]:
    """It refuses a value that reads as missing, which would erase the rows of everyone who has none."""
    hashes = category_hashes(schema, column)
    found = [hashes[value] for value in values]
    if hashes[None] in found:
        raise DeepGBMError(f"{shown(values[found.index(hashes[None])])} stands for a missing value of {shown(column)}")
    return found


def _schemas(store: VersionStore) -> Iterator[Schema]:
    """The distinct schemas of the versions, and of the events that wait in them."""
    origins: set[str] = set()
    for number in store.numbers():
        with suppress(DamagedVersionError, MissingVersionError):
            origins |= _origins_in(store.manifest(number))
    if not origins:
        raise DamagedVersionError(f"every version in {store.directory} is damaged")
    return (Origin.from_text(origin).schema for origin in origins)


def _origins_in(manifest: Manifest) -> set[str]:
    forms = [form for contents in manifest.contents.logs.values() for form in contents.forms]
    return {manifest.header.origin.to_text(), *(Form.from_text(form).origin for form in forms)}


def _rewrite(store: VersionStore, number: int, erasure: Erasure, erasures_so_far: int) -> None:
    """Put an erased copy in the place of an earlier version.

    It loses its waiting events, which a rollback does not use, and which the stream cannot lead on from any more.
    """
    try:
        while True:
            stamp = store.stamps().get(number)
            saved = store.read(number)
            erased = erased_version(Version(saved.header, saved.arrays), erasure)
            header = replace(erased.header, progress=replace(erased.header.progress, erasures=erasures_so_far))
            if store.stamps().get(number) == stamp:  # else another erasure has rewritten it meanwhile
                store.overwrite(Version(header, erased.arrays))
                return
    except MissingVersionError:
        pass  # the learner has pruned it
    except DamagedVersionError as error:
        log.warning("%s; it is deleted, since nothing can be erased from it", error)
        store.delete(number)


def _delete_unnamed_files(store: VersionStore) -> None:
    """Delete the segments that the earlier versions had, and the deltas of the writers before the erasure."""
    while not store.delete_unnamed_segments():
        pass  # the learner has pruned a version while they were listed
    delete_deltas(store, but_of=store.manifest(store.numbers()[-1]).contents.writer)
