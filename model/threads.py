"""Thread counts, set on purpose."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy  # noqa: F401  # so that its BLAS is found
from threadpoolctl import ThreadpoolController


@functools.cache  # finding them takes milliseconds
def _blas_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The network's products are too small for threads, which would only spin.

    threadpoolctl's `limit` would add a tenth to the cost of predicting a single row.
    """
    counts = [(library, library.get_num_threads()) for library in _blas_libraries()]
    for library, _ in counts:
        library.set_num_threads(1)
    try:
        yield
    finally:
        for library, count in counts:
            library.set_num_threads(count)
