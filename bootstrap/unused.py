"""Refuses the settings that reading a table, or training on it, would not use."""

import itertools
import os
from pathlib import Path

from ..model.errors import DeepGBMError
from ..model.given import Given
from ..model.parts import PARTS
from ..model.settings import ModelSettings
from .settings import RelatedSettings, RelatedTables, TableSettings
from .tables import locations
from .tables.source import TableSource


def refuse_unused_by_table(given: Given, table: TableSource) -> None:
    """Refuse --separator and its like for a table that is no CSV or TSV file."""
    names = given.flags_among(TableSettings.OF_DELIMITED_FILES)
    tables = [table, *(related for _, related in RelatedTables.among(given).related)]
    if names and not any(map(_is_delimited, tables)):
        given.refuse(names, "is for a CSV or TSV file, and this table is neither; leave it out")


def refuse_unused_by_training(given: Given, table: TableSource) -> None:
    """Refuse the flags that would have no effect on a bootstrap or a backtest of `table`."""
    refuse_unused_by_table(given, table)
    RelatedSettings.among(given)  # it refuses a --related-key without its table
    settings = ModelSettings.among(given)
    settings.refuse_unused(given)
    _refuse_unknown_parts(settings)
    if settings.preset == "paper":
        given.refuse(["init_score"], "is no part of the published model, which --preset paper is; leave one out")
    if not given.get("time"):
        of_keys = ["memory"] if given.get("related") else ["memory", "max_keys"]
        given.refuse_flags(of_keys, "needs --time, to say when each row happened")
    if not (given.get("time") or given.get("event_time") or given.get("label_time")):
        given.refuse_flags(["time_format"], "needs --time or --event-time, the column that it describes")


def _refuse_unknown_parts(settings: ModelSettings) -> None:
    """Refuse a name in --without that switches no part off."""
    switches = dict.fromkeys(itertools.chain.from_iterable(part.switches for part in PARTS))
    if unknown := set(settings.without).difference(switches):
        raise DeepGBMError(f"--without: {min(unknown)!r} is not one of {', '.join(switches)}")


def _is_delimited(table: TableSource) -> bool:
    """Whether `table` may be CSV or TSV. Files of an unknown format count, so that reading them names that fault."""
    if not isinstance(table, str | os.PathLike):
        return False
    formats = {locations.file_format(path) for path in locations.find_files(Path(table))}
    return not formats <= {"parquet", "json"}
