"""Compiles loops with numba, and keeps the result on disk where it can."""

import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache
from numba.core.errors import NumbaIRAssumptionWarning

log = logging.getLogger(__name__)
Function = Callable[..., Any]
REORDERED = {"arcp", "contract", "reassoc"}  # as `fastmath`: the last digit may change, and NaN keeps its meaning
warnings.filterwarnings("ignore", category=NumbaIRAssumptionWarning)  # numba's note to itself on inlined variables


@functools.cache
def _warn_once() -> None:
    log.warning("compiled code cannot be saved, so each start is slower; set NUMBA_CACHE_DIR to a writable folder")


class _Cache(FunctionCache):
    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except OSError:  # a full disk
            _warn_once()


def compiled(allocates: bool = True, **options: Any) -> Callable[[Function], Function]:
    """As `njit(cache=True)`, which raises if it cannot write.

    A loop that `allocates` no array need not count the references to its views, which can take most of its time.
    """
    options |= {"no_cfunc_wrapper": True, "_nrt": allocates}

    def decorate(function: Function) -> Function:
        dispatcher: Any = njit(**options)(function)
        try:
            dispatcher._cache = _Cache(function)
        except RuntimeError:  # no folder is writable
            _warn_once()
        return dispatcher

    return decorate
