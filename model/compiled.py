"""Compiles loops with numba, and keeps the result on disk where it can. An image brings them already compiled."""

import functools
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash
from numba import njit
from numba.core.caching import CompileResultCacheImpl, FunctionCache, InTreeCacheLocator
from numba.core.errors import NumbaIRAssumptionWarning

log = logging.getLogger(__name__)
Function = Callable[..., Any]
REORDERED = {"arcp", "contract", "reassoc"}  # as `fastmath`: the last digit may change, and NaN keeps its meaning
warnings.filterwarnings("ignore", category=NumbaIRAssumptionWarning)  # numba's note to itself on inlined variables
_LAYERS = "model", "store", "learner", "bootstrap", "online", "stream", "cli"  # each imports only from those before it
_DIGEST_MARK = "-source-"
_PRECOMPILED = Path(__file__).with_name("precompiled")  # scripts/precompile.py fills it


@functools.cache
def _source_digest(layer: str) -> str:
    """A hash of all the source that a loop in the package `layer` can call."""
    digest = xxhash.xxh3_64()
    for name in _LAYERS:
        for path in sorted((Path(__file__).parents[1] / name).rglob("*.py")):
            digest.update(path.read_bytes())
        if name == layer:
            break
    return digest.hexdigest()


@functools.cache
def _warn_once() -> None:
    log.warning("compiled code cannot be saved, so each start is slower; set NUMBA_CACHE_DIR to a writable folder")


class _CacheFiles(CompileResultCacheImpl):
    """numba notices a change only in a function's own file, though its machine code holds all that it calls.

    So the files' names have a digest of the source. A check inside them would let two releases mix their files.
    """

    def __init__(self, function: Function) -> None:
        layer = function.__module__.removeprefix("deepgbm.").partition(".")[0]
        self.mark = _DIGEST_MARK + _source_digest(layer)
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return super().get_filename_base(fullname + self.mark, abiflags)


class _PrecompiledLocator(InTreeCacheLocator):
    """Where NUMBA_CACHE_DIR would have put a function, had it named the folder of precompiled code."""

    def get_cache_path(self) -> str:
        return str(_PRECOMPILED / self.get_suitable_cache_subpath(self._py_file))

    def ensure_cache_path(self) -> None:
        """It need not be writable."""


class _PrecompiledFiles(_CacheFiles):
    _locator_classes = [_PrecompiledLocator]  # noqa: RUF012


class _PrecompiledCache(FunctionCache):
    _impl_class = _PrecompiledFiles


class _Cache(FunctionCache):
    _impl_class = _CacheFiles
    _impl: Any

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        loaded = super().load_overload(sig, target_context)
        if loaded is None and _PRECOMPILED.is_dir():
            return _PrecompiledCache(self._py_func).load_overload(sig, target_context)
        return loaded

    def save_overload(self, sig: Any, data: Any) -> None:
        """Save compiled code, and delete what was compiled from other source. If that fails, it only warns."""
        try:
            for path in Path(self.cache_path).glob(f"*{_DIGEST_MARK}*"):
                if self._impl.mark not in path.name:
                    path.unlink(missing_ok=True)
            super().save_overload(sig, data)
        except OSError:  # a full disk
            _warn_once()


def compiled(allocates: bool = True, **options: Any) -> Callable[[Function], Function]:
    """A decorator like numba's `njit(cache=True)`, but it only warns where the cache cannot be written.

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
