"""Line charts as SVG."""

import io
import itertools
from collections.abc import Mapping

import matplotlib
import numpy as np
from markupsafe import Markup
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


def chart(lines: Lines, x_name: str, y_name: str, diagonal: bool = False) -> Markup:
    """Drawn twice, since on a phone the wide one's text would be too small to read."""
    keys = (
        Markup('<li><i style="background: {}"></i>{}</li>').format(*pair)
        for pair in zip(itertools.cycle(_COLOURS), lines)
    )
    drawings = (
        Markup('<svg class="{}" role="img" aria-label="{} by {}"').format(name, y_name, x_name)
        + Markup(drawing(lines, x_name, y_name, size, diagonal).partition("<svg")[2])
        for name, size in (("wide", (9, 3.4)), ("narrow", (4, 3)))
    )
    return Markup('<ul class="legend">{}</ul>{}').format(Markup().join(keys), Markup().join(drawings))


def drawing(
    lines: Lines, x_name: str, y_name: str, size: tuple[float, float], diagonal: bool = False, legend: bool = False
) -> str:
    figure, text = Figure(figsize=size, layout="constrained"), io.StringIO()
    axes = figure.add_subplot(xlabel=x_name, ylabel=y_name)
    for rank, ((name, (x, y)), colour) in enumerate(zip(lines.items(), itertools.cycle(_COLOURS))):
        axes.plot(x, y, label=name, color=colour, zorder=20 - rank)
    if diagonal:
        axes.axline((centre := float(np.mean(axes.get_xlim())), centre), slope=1, color="#999", linestyle="--")
    axes.grid(axis="y", color="#e5e5e5")
    if any(np.asarray(x).dtype.kind == "M" for x, _ in lines.values()):
        inches = int(size[0])  # about one tick for each
        locator = AutoDateLocator(minticks=inches // 2, maxticks=inches + 2)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    else:
        axes.locator_params(axis="x", nbins=int(size[0]))
        axes.xaxis.set_major_formatter("{x:,.8g}")
    if legend:
        figure.legend(loc="outside upper left", ncols=len(lines), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": f"{y_name}{size}"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()
