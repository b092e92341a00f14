"""Tables of Kalman weights that drift back to their prior while no label touches them (Ornstein-Uhlenbeck drift).

The drift is applied lazily, when a weight is read. So a table's row starts with the time of its last step. Then come
its weights, as [speed, output, (mean, explained)]; see `kalman.Weight`. Each speed has a time constant of its own.
"""

from .arrays import Array
from .compiled import compiled
from .kalman import Weight

STEPPED_AT = 0  # the column of the time
FIRST_WEIGHT = 1  # the column at which the weights start


def row_width(speeds: int, outputs: int) -> int:
    return FIRST_WEIGHT + 2 * speeds * outputs


@compiled(inline="always")
def weight_column(speed: int, output: int, outputs: int) -> int:
    """The column of a weight's mean. The share of its variance that is explained comes next."""
    return FIRST_WEIGHT + 2 * (speed * outputs + output)


@compiled(inline="always")
def left_after(elapsed: float, time_constant: float) -> float:
    """The share of a mean that is left after a time: close to exp(-elapsed / time_constant), and much cheaper."""
    x = elapsed * (1 / time_constant)
    return 1 / (1 + x * (1 + x * (0.5 + x * (1 / 6))))


@compiled(inline="always")
def faded_weight(table: Array, row: int, column: int, now: float, time_constant: float) -> Weight:
    """The weight at `column`, as it has drifted from its row's last step until `now`. The table is not changed."""
    left = left_after(now - table[row, STEPPED_AT], time_constant)
    return Weight(left * table[row, column], left * left * table[row, column + 1])


@compiled(inline="always")
def store_weight(table: Array, row: int, column: int, weight: Weight) -> None:
    """Write a weight back. The caller sets the row's time."""
    table[row, column] = weight.mean
    table[row, column + 1] = weight.explained
