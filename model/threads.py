"""Thread counts, set on purpose."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy  # noqa: F401  # so that its BLAS is found
from threadpoolctl import ThreadpoolController


@functools.cache  # finding them takes milliseconds
def _blas_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def one_blas_thread(has_products: bool = True) -> AbstractContextManager[None]:
    """The network's products are too small for threads, which would only spin.

    A single row is predicted without BLAS, and setting the count would take a tenth of its time.
    """
    return _on_one_thread() if has_products else nullcontext()


@contextmanager
def _on_one_thread() -> Iterator[None]:
    counts = [(library, library.get_num_threads()) for library in _blas_libraries()]
    for library, _ in counts:
        library.set_num_threads(1)
    try:
        yield
    finally:
        for library, count in counts:
            library.set_num_threads(count)
