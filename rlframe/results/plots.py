"""Learning curves: a row for each env, by steps and by time."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from rlframe.results.groups import Curve, Group
from rlframe.results.intervals import bootstrap_interval
from rlframe.text import plural

# Okabe and Ito's palette, which stays distinct for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.")
_MAX_POINTS = 300
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "text.parse_math": False,  # a $ in a run's name is text
}


def write_curves(groups: Sequence[Group], folder: Path) -> None:
    by_env = defaultdict(list)
    for group in groups:
        by_env[group.env_id].append(group)
    labels = list(dict.fromkeys(group.label for group in groups))
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(7, 2.7 * len(by_env)))
        rows = figure.subplots(
            len(by_env), 2, sharey="row", squeeze=False, gridspec_kw={"hspace": 0.55, "wspace": 0.08}
        )
        for (env_id, shown), (by_steps, by_time) in zip(by_env.items(), rows, strict=True):
            _draw_env(env_id, shown, labels, by_steps, by_time)
        for suffix in ("png", "pdf"):
            figure.savefig(folder / f"curves.{suffix}", dpi=200, bbox_inches="tight")


def mean_curve(xs: Sequence[np.ndarray], ys: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """x, the mean and its interval. A run that ended sooner holds its last value, as its policy does."""
    grid = np.unique(np.concatenate(xs))
    grid = grid[grid >= max(x[0] for x in xs)]
    if len(grid) > _MAX_POINTS:
        grid = np.linspace(grid[0], grid[-1], _MAX_POINTS)
    values = np.array([np.interp(grid, x, y) for x, y in zip(xs, ys, strict=True)])
    return grid, values.mean(axis=0), *bootstrap_interval(values)


def _draw_env(env_id: str, groups: list[Group], labels: list[str], by_steps: Axes, by_time: Axes) -> None:
    curves = [run.curve for group in groups for run in group.runs if run.curve]
    longest = max((curve.seconds[-1] for curve in curves), default=0)
    unit, seconds = (
        ("hours", 3600) if longest > 10_800 else ("minutes", 60) if longest > 300 else ("seconds", 1)
    )
    sources = {curve.source for curve in curves}
    handles = []
    for group in groups:
        lap, index = divmod(labels.index(group.label), len(_COLOURS))
        style = {"color": _COLOURS[index], "linestyle": _DASHES[lap % len(_DASHES)]}
        _draw_group(by_steps, group, lambda curve: curve.steps, style)
        _draw_group(by_time, group, lambda curve: curve.seconds / seconds, style)
        handles.append(Line2D([], [], label=_legend(group, len(sources) > 1), **style))  # type: ignore[arg-type]
    if any(run.left_out_because and run.curve for group in groups for run in group.runs):
        handles.append(Line2D([], [], color="grey", linestyle=":", label="a run left out of the mean"))

    by_steps.set_title(env_id, loc="left", fontweight="bold")
    by_steps.set(
        xlabel="Transitions", ylabel=f"{sources.pop().title()} return" if len(sources) == 1 else "Return"
    )
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(xlabel=f"Time ({unit})")
    for axes in (by_steps, by_time):
        axes.set_xlim(left=0)
    by_time.legend(
        handles=handles,
        loc="upper left",
        bbox_to_anchor=(1.02, 1),
        borderaxespad=0,
        ncols=1 + len(handles) // 13,
    )


def _draw_group(axes: Axes, group: Group, x_of: Any, style: dict[str, Any]) -> None:
    for run in group.runs:
        if run.left_out_because and run.curve:
            axes.plot(x_of(run.curve), run.curve.returns, ":", color=style["color"], linewidth=0.9)
    curves: list[Curve] = group.curves
    if curves:
        x, mean, low, high = mean_curve(list(map(x_of, curves)), [curve.returns for curve in curves])
        axes.plot(x, mean, linewidth=1.5, marker="o" if len(x) == 1 else "", **style)
        axes.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)


def _legend(group: Group, name_the_source: bool) -> str:
    count, inexact = len(group.counted), sum(not run.exact for run in group.counted)
    notes = [plural(count, "seed"), *([f"{inexact} inexact"] if inexact else [])]
    notes += [curve.source for curve in group.curves[:1] if name_the_source]
    return textwrap.fill(f"{group.label} ({', '.join(notes)})", 44)
