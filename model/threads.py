"""Thread counts, set on purpose."""

from contextlib import AbstractContextManager

from threadpoolctl import threadpool_limits


def one_blas_thread() -> AbstractContextManager[object]:
    """The network's products are too small for threads, which would only spin."""
    return threadpool_limits(1, "blas")
