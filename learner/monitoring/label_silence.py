"""Notices that the labels have stopped, from how many come in each window of events.

Labels may come in nightly batches. So a silence counts only once it is twice as long as any before it.
"""

from dataclasses import dataclass

_FEWEST_SILENT_WINDOWS = 2  # as for a drift, one window alone is no alert
_LABELS_TO_MISS = 30  # that were due; where labels are rare, a shorter silence may be chance
_RATE_WINDOWS = 8  # the span of the usual rate: longer is steadier, and slower to follow a change
_LONGEST_FADING = 0.999  # for each window with labels, so that one outage does not set the limit for good


@dataclass
class LabelSilence:
    """A version holds the fields as one array, in this order."""

    usual_rate: float = 0.0  # labels for each window
    windows: float = 0.0  # in a row without a label, up to now
    longest: float = 0.0  # windows: the longest silence that has ended

    def add_window(self, labels: int) -> None:
        """Count a window in which this many labels came. There is no silence before the first label."""
        if not labels:
            if self.usual_rate:
                self.windows += 1
            return
        rate = labels / (self.windows + 1)
        if self.usual_rate:
            self.usual_rate += (rate - self.usual_rate) / _RATE_WINDOWS
        else:
            self.usual_rate = rate
        self.longest = max(self.windows, self.longest * _LONGEST_FADING)
        self.windows = 0.0

    @property
    def labels_have_stopped(self) -> bool:
        unusually_long = self.windows >= _FEWEST_SILENT_WINDOWS + 2 * self.longest
        return unusually_long and self.windows * self.usual_rate >= _LABELS_TO_MISS
