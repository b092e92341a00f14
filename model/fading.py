"""How a weight drifts back to zero."""

from numba import njit


@njit(cache=True, inline="always")
def left_after(elapsed: float, time_constant: float) -> float:
    """Close to exp(-elapsed / time_constant), and much cheaper."""
    x = elapsed * (1 / time_constant)
    return 1 / (1 + x * (1 + x * (0.5 + x * (1 / 6))))
