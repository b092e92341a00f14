"""Line charts as SVG. `Lines` has the x and the y values of each line, by its name."""

import io
import itertools
from collections.abc import Mapping

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from ...model.arrays import Array

Lines = Mapping[str, tuple[Array, Array]]
_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#7a5195",
    "#777777",
    "#000000",
    "#8c564b",
    "#b2b200",
    "#17becf",
)
_INCHES = {"wide": (9, 3.4), "narrow": (4, 3)}  # the width and the height, by the class that the page's style shows


def chart(lines: Lines, x_name: str, y_name: str, diagonal: bool = False) -> Markup:
    """The HTML of a chart with its legend.

    It is drawn in two sizes, of which the page shows one, since on a phone the wide one's text would be too small.
    """
    legend_items = []
    for colour, name in zip(itertools.cycle(_COLOURS), lines):
        legend_items.append(Markup('<li><i style="background: {}"></i>{}</li>').format(colour, name))
    html = Markup('<ul class="legend">{}</ul>').format(Markup().join(legend_items))
    for css_class, size in _INCHES.items():
        _, _, after_opening = drawing(lines, x_name, y_name, size, diagonal).partition("<svg")
        html += Markup('<svg class="{}" role="img" aria-label="{} by {}"').format(css_class, y_name, x_name)
        html += Markup(after_opening)
    return html


def drawing(
    lines: Lines, x_name: str, y_name: str, size: tuple[float, float], diagonal: bool = False, legend: bool = False
) -> str:
    """The text of an SVG file of `size` inches. The first line lies on top, and the `diagonal` is y = x, dashed."""
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.add_subplot(xlabel=x_name, ylabel=y_name)
    for rank, (name, (x, y)) in enumerate(lines.items()):
        axes.plot(x, y, label=name, color=_COLOURS[rank % len(_COLOURS)], zorder=20 - rank)
    if diagonal:
        centre = float(np.mean(axes.get_xlim()))
        axes.axline((centre, centre), slope=1, color="#999", linestyle="--")
    axes.grid(axis="y", color="#e5e5e5")
    has_dates = any(np.asarray(x).dtype.kind == "M" for x, _ in lines.values())
    _set_x_ticks(axes, int(size[0]), has_dates)
    if legend:
        figure.legend(loc="outside upper left", ncols=len(lines), frameon=False)

    text = io.StringIO()
    # With a fixed salt and no date, the same chart is always the same text.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": f"{y_name}{size}"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()


def _set_x_ticks(axes: Axes, inches: int, dates: bool) -> None:
    """Give the x axis about one tick for each of its `inches`, written as dates or as plain numbers."""
    if dates:
        locator = AutoDateLocator(minticks=inches // 2, maxticks=inches + 2)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    else:
        axes.locator_params(axis="x", nbins=inches)
        axes.xaxis.set_major_formatter("{x:,.8g}")
