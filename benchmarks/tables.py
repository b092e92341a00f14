"""Results as Markdown, ready for the manual."""

from collections.abc import Iterable, Sequence


def print_markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(cells) + " |", flush=True)
