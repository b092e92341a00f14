"""Notes which settings the product reads. As a program, it is `deepgbm` and writes their names to $READS."""

import os
import traceback
from pathlib import Path

from deepgbm.cli.main import main
from deepgbm.model.settings import Settings

_ONLY_CHECKING = {"model_validate", "refuse_unused"}


def noting(reads, on_new=lambda: None):
    """A `__getattribute__` for `Settings`. Checking a setting does not count as reading it."""

    def read(settings, name):
        if name not in reads and name in type(settings).model_fields:
            callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
            if not callers & _ONLY_CHECKING:
                reads.add(name)
                on_new()
        return object.__getattribute__(settings, name)

    return read


if __name__ == "__main__":
    names = set()
    Settings.__getattribute__ = noting(names, lambda: Path(os.environ["READS"]).write_text(" ".join(list(names))))
    main()
