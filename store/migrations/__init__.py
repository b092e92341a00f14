"""All that is known of older formats. A version is converted when it is read, and its files stay as they are."""

from typing import Any

import msgspec
from msgspec.structs import replace

from ..contents import Contents
from ..version import FORMAT, Header, Version


def upgraded_manifest(header: Header, contents: Contents) -> tuple[Header, Contents]:
    """What can be converted without the arrays. The header still names its format."""
    if header.format == FORMAT:
        return header, contents
    # Its learner's deltas are in its own format, so a scorer follows only its versions.
    contents = replace(contents, deltas_from=None)
    if header.format == 3:
        return header, contents
    names = {"watch": "status", "good": "last_good"}
    guard = {names[name]: part for name, part in header.guard.items()}
    if "contest" in guard.get("status", ()):
        guard["status"]["selection"] = guard["status"].pop("contest")
    for description in filter(None, (header.model, guard.get("last_good"))):
        _add_reading(description["schema"])
    logs = {name: replace(log, forms=list(map(_upgraded_form, log.forms))) for name, log in contents.logs.items()}
    return replace(header, guard=guard), replace(contents, logs=logs)


def _add_reading(schema: dict[str, Any]) -> None:
    """Make an old schema go on reading categories as it did, since its ids are hashes of their spelling."""
    schema["reading"] = schema.get("reading") or {"plain_categories": True}


def _upgraded_form(text: str) -> str:
    """The JSON that describes a log's records, with the schema in its origin upgraded."""
    form = msgspec.json.decode(text)
    origin = msgspec.json.decode(form["origin"])
    _add_reading(origin["schema"])
    form["origin"] = msgspec.json.encode(origin).decode()
    return msgspec.json.encode(form).decode()


def upgraded(version: Version) -> Version:
    """Convert a version, whose manifest has been upgraded, to today's format.

    It may have only the arrays that predict.
    """
    if version.header.format == FORMAT:
        return version
    # They load the model's code, which `deepgbm versions` does without.
    from . import format1, format2, format3, time_branches

    for step in (format1, format2, format3)[version.header.format - 1 :]:
        version = step.upgraded(version)
    version = time_branches.upgraded(version)
    return Version(replace(version.header, format=FORMAT), version.arrays, version.logs)
