"""The real `deepgbm` command, whose model directory hangs for as long as the file `$HANG` exists.

If that file says `reads`, those hang too.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from deepgbm.cli.main import main
from deepgbm.store.folders import DiskFolder


def hanging(method: Callable[..., Any], word: str) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        with suppress(FileNotFoundError):
            while word in Path(os.environ["HANG"]).read_text():
                time.sleep(0.02)
        return method(*arguments)

    return call


if __name__ == "__main__":
    for names, word in ((("create", "replace"), ""), (("listing", "read", "delete", "free_bytes"), "reads")):
        for name in names:
            setattr(DiskFolder, name, hanging(getattr(DiskFolder, name), word))
    main()
