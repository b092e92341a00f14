"""The part of a manifest that names a version's segments, the files that hold its arrays and its logs.

A writer counts steps: each is one state of the arrays. A chain is a base segment with all arrays, followed by
segments with what has changed since.

A version is one saved state of a model, and its manifest is the file that makes it exist. A log is an append-only list
of records, which have serial numbers.
"""

import msgspec


class ArraySegment(msgspec.Struct, frozen=True):
    """What changed between two of a writer's steps. A base holds everything."""

    name: str
    checksum: str
    size: int
    since: int  # 0 for a base
    step: int


class LogSegment(msgspec.Struct, frozen=True, array_like=True):
    name: str
    form: int  # its place among the log's forms
    count: int
    first: int  # serial numbers
    last: int


class LogContents(msgspec.Struct, frozen=True):
    forms: list[str]
    segments: list[LogSegment]


class Contents(msgspec.Struct, frozen=True, kw_only=True):
    writer: str = ""  # steps compare only within one writer
    step: int = 0
    chains: dict[str, list[ArraySegment]] = {}  # for each group of arrays, a base and its deltas
    logs: dict[str, LogContents] = {}
    deltas_from: int | None = None  # the step from which the writer's next delta for scorers leads on

    def names(self) -> set[str]:
        """The files of all segments."""
        names = set()
        for chain in self.chains.values():
            names.update(segment.name for segment in chain)
        for log in self.logs.values():
            names.update(segment.name for segment in log.segments)
        return names
