"""How every figure looks."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from yolov8_uq.uncertainty.measures import MEASURES

RC: Any = {
    "text.parse_math": False,  # A name may hold dollar signs.
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
# Okabe and Ito's palette, then Paul Tol's muted one. Markers differ too, for print in grey.
_COLOURS = (
    *("#000000", "#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7"),
    *("#332288", "#999933", "#882255", "#44AA99", "#888888"),
)
_MARKERS = "os^Dv<>PX*h"
LABELS = {
    "map": "mAP",
    "pdq": "PDQ",
    "box_nll": "Box NLL",
    "energy_score": "Energy score",
    "dece": "D-ECE",
    "auroc_score": "AUROC",
    "aleatoric_box_relative": "Aleatoric box / size²",
    "epistemic_box_relative": "Epistemic box / size²",
    "mean_diameter": "Mean diameter (px)",
    "followed_share": "Share still found",
}


def label(name: str) -> str:
    if name in MEASURES and MEASURES[name].title:
        return MEASURES[name].title
    return LABELS.get(name, name.replace("_", " ").capitalize())


def method_styles(names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Each method's colour and marker, the same in every figure."""
    return {
        name: {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}
        for index, name in enumerate(names)
    }


def panels(
    rows: int, columns: int, height: float = 1.9, **options: Any
) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(max(2.3 * columns, 6.5), height * rows + 0.5), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def legend(figure: Figure, styles: dict[str, dict[str, Any]]) -> Figure:
    handles = [Line2D([], [], **style) for style in styles.values()]
    entry_inches = 0.6 + 0.07 * max(map(len, styles))
    columns = max(1, int(figure.get_figwidth() / entry_inches))
    figure.legend(handles, list(styles), loc="outside lower center", ncols=columns)
    return figure


def whole_numbers(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def plain_log_ticks(axis: Axis) -> None:
    """Matplotlib's own logarithmic labels are mathematics, which is switched off."""
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def pages(name: str, items: Sequence[str], size: int = 4) -> Iterator[tuple[str, Sequence[str]]]:
    """Split the rows of a tall figure over several, each with a file name."""
    for start in range(0, len(items), size):
        yield (f"{name}_{start // size + 1}" if start else name), items[start : start + size]
