"""Results as Markdown, ready for the manual."""

import itertools
from collections.abc import Iterable, Sequence


def print_markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for cells in itertools.chain((header, ["---"] * len(header)), rows):
        print("| " + " | ".join(cells) + " |", flush=True)
