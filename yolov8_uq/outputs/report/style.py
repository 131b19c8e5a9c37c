"""How every figure looks, and the two kinds of plot that most of them are."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from yolov8_uq.uncertainty.measures import MEASURES

Styles = Mapping[str, dict[str, Any]]

COLUMN_INCHES, PAGE_INCHES = 3.25, 6.75
_MOST_COLUMNS = 5
RC: Any = {
    "text.parse_math": False,  # A name may hold dollar signs.
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
REFERENCE: Any = {"linestyle": ":", "color": "grey", "zorder": 0}
# Okabe and Ito's palette, then Paul Tol's muted one. Markers differ too, for print in grey.
_COLOURS = (
    *("#000000", "#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7"),
    *("#332288", "#999933", "#882255", "#44AA99", "#888888"),
)
_MARKERS = "os^Dv<>PX*h"
_LABELS = {
    "map": "mAP",
    "mpc": "mPC",
    "rpc": "rPC",
    "pdq": "PDQ",
    "dece": "D-ECE",
    "auroc_score": "AUROC",
    "box_nll": "Box NLL",
    "box_nll_aleatoric": "NLL, only aleatoric",
    "box_nll_dfl": "NLL, DFL baseline",
    "box_nll_size": "NLL, size baseline",
    "mean_diameter": "Mean diameter (px)",
    "followed_share": "Fraction still found",
    "confidence": "Raw score",
    "dfl": "DFL variance",
    "size": "Box size",
}


def label(name: str, unit: bool = True) -> str:
    """The words for a score or a measure. Text that has capitals stays as it is."""
    if name.endswith("_relative") and name not in MEASURES:
        return f"{label(name.removesuffix('_relative'), unit=False)} / size²"
    plain = name.replace("_", " ").capitalize() if name.islower() else name
    title = (MEASURES[name].title if name in MEASURES else _LABELS.get(name)) or plain
    return title if unit else title.partition(" (")[0]


def distinct_styles(names: Sequence[str]) -> Styles:
    return {
        name: {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}
        for index, name in enumerate(names)
    }


def panels(
    titles: Sequence[str], rows: Sequence[str] = ("",), height: float = 1.55
) -> tuple[Figure, list[list[Axes]]]:
    """A panel for each title in each row. A row without a name has the titles on its y axes."""
    wraps = -(-len(titles) // _MOST_COLUMNS)
    columns = -(-len(titles) // wraps)
    size = PAGE_INCHES if len(titles) > 1 else COLUMN_INCHES, height * wraps * len(rows) + 0.3
    figure, grid = Figure(size, layout="constrained"), []
    places = figure.add_gridspec(wraps * len(rows), columns)
    for number, name in enumerate(rows):
        first = number * wraps * columns
        grid.append([figure.add_subplot(places[first + n]) for n in range(len(titles))])
        for column, (axes, title) in enumerate(zip(grid[-1], titles, strict=True)):
            axes.locator_params(nbins=max(4, 7 - columns))
            if not name:
                axes.set_ylabel(textwrap.fill(title, 26))
                continue
            axes.set_title(textwrap.fill(title, 90 // columns) * (number == 0 or wraps > 1))
            axes.set_ylabel(name * (column % columns == 0))
    return figure, grid


def lines(
    tables: Mapping[str, pd.DataFrame] | pd.DataFrame,
    x: str | Sequence[str],
    metrics: Sequence[str],
    styles: Styles,
    unit: bool = True,
) -> Figure:
    """A row for each table, a panel for each metric, and a line for each method (and `run`).

    A metric's interval, if it has one, is in the columns "METRIC low" and "METRIC high".
    """
    tables = {"": tables} if isinstance(tables, pd.DataFrame) else tables
    titles, drawn, opacity = [label(m, unit) for m in metrics], set(), 0.5 / (2 + len(styles))
    figure, grid = panels(titles, list(tables), 2 if len(tables) == 1 and len(titles) < 4 else 1.55)
    for row, table in zip(grid, tables.values(), strict=True):
        for axes, along, metric in zip(row, np.broadcast_to(x, len(row)), metrics, strict=True):
            known = table.reindex(columns=["method", "run", along, *with_interval(metric)])
            known = known.dropna(subset=[along, metric])
            for (name, _), own in known.groupby(["method", "run"], dropna=False, sort=False):
                (at, y, low, high), style = own.iloc[:, 2:].to_numpy(float).T, styles[name]
                axes.plot(at, y, markevery=1 + len(at) // 21 * 2, **style)
                if along == "severity" and len(at) > 1:
                    axes.fill_between(at, low, high, fc=style["color"], alpha=opacity)
                elif np.isfinite(low).any():
                    axes.vlines(at, low, high, style["color"], linewidth=0.6)
                drawn.add(name)
            axes.set_xlabel(label(str(along)))
            if known.empty:
                axes.text(0.5, 0.5, "no value", ha="center", transform=axes.transAxes)
                axes.set(xticks=[], yticks=[])
            elif along == "severity":
                axes.set_xticks(table.severity.unique())
            elif pd.api.types.is_integer_dtype(known[along]):
                axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    return legend(figure, {name: style for name, style in styles.items() if name in drawn})


def categories(
    names: Sequence[str], metrics: Sequence[str], inches_each: float
) -> tuple[Figure, list[Axes]]:
    """A panel for each metric, with `names` down its side."""
    figure, (row,) = panels([""] * len(metrics), height=min(0.6 + len(names) * inches_each, 7.5))
    for axes, metric in zip(row, metrics, strict=True):
        axes.set(xlabel=textwrap.fill(label(metric), 16), ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), names)
        axes.set_yticks(np.arange(1, len(names)) - 0.5, minor=True)
        axes.tick_params("y", which="both", length=0, labelleft=axes.bbox.x0 == row[0].bbox.x0)
        axes.grid(axis="y", which="minor", color="0.9")
    return figure, row


def dots(table: pd.DataFrame, category: str, metrics: Sequence[str], styles: Styles) -> Figure:
    """A panel for each metric, a row for each category, and in it a dot for each method."""
    places, names = pd.factorize(table[category])
    figure, row = categories(names, metrics, max(0.16, 0.06 * len(styles)))
    for axes, metric in zip(row, metrics, strict=True):
        for index, (name, style) in enumerate(styles.items()):
            own = (table.method == name).to_numpy()
            value, low, high = table[own].reindex(columns=with_interval(metric)).to_numpy(float).T
            y = places[own] + 0.8 * ((index + 0.5) / len(styles) - 0.5)
            axes.hlines(y, low, high, style["color"], linewidth=0.8)
            axes.plot(value, y, linestyle="none", **style)
    return legend(figure, styles)


def gallery(pictures: Mapping[str, np.ndarray]) -> Figure:
    figure, (row,) = panels(list(pictures), [" "], 1.8 if len(pictures) in (2, 3, 6) else 1.3)
    for axes, pixels in zip(row, pictures.values(), strict=True):
        axes.imshow(pixels)
        axes.set_axis_off()
    return figure


def diagonals(row: Sequence[Axes]) -> None:
    for axes in row:
        axes.axline((0.5, 0.5), slope=1, **REFERENCE)


def legend(figure: Figure, styles: Styles) -> Figure:
    """Above the panels, in a figure that grows to hold it."""
    if styles:
        columns = max(1, int(figure.get_figwidth() / (0.5 + 0.065 * max(map(len, styles)))))
        handles = [Line2D([], [], **style) for style in styles.values()]
        figure.legend(handles, styles, loc="outside upper center", ncols=columns, columnspacing=1)
        figure.set_figheight(figure.get_figheight() + 0.18 * -(-len(styles) // columns))
    return figure


def with_interval(metric: str) -> list[str]:
    return [metric, f"{metric} low", f"{metric} high"]
