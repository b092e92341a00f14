"""Thread counts, set on purpose."""

import functools
from contextlib import AbstractContextManager

import numpy  # noqa: F401  # so that its BLAS is found
from threadpoolctl import ThreadpoolController

_controller = functools.cache(ThreadpoolController)  # finding the libraries takes milliseconds


def one_blas_thread() -> AbstractContextManager[object]:
    """The network's products are too small for threads, which would only spin."""
    return _controller().limit(limits=1, user_api="blas")
