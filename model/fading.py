"""How a weight drifts back to zero."""

from .compiled import compiled


@compiled(inline="always")
def left_after(elapsed: float, time_constant: float) -> float:
    """Close to exp(-elapsed / time_constant), and much cheaper."""
    x = elapsed * (1 / time_constant)
    return 1 / (1 + x * (1 + x * (0.5 + x * (1 / 6))))
