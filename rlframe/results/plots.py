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

from rlframe.results.curves import Curve
from rlframe.results.groups import Group
from rlframe.results.statistics import mean_curve
from rlframe.text import plural

# Okabe and Ito's palette, which stays distinct for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.")
_WIDTH_INCHES, _ROW_INCHES, _GAP_INCHES, _LEGEND_LINE_INCHES = 7, 1.9, 0.85, 0.125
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
Styles = dict[Group, dict[str, Any]]


def write_curves(groups: Sequence[Group], folder: Path) -> None:
    by_env = defaultdict(list)
    for group in groups:
        by_env[group.env_id].append(group)
    panels = list(map(_best_that_fit, by_env.values()))
    styles = _styles([group for shown in panels for group in shown])
    legends = [
        _legend_handles(shown, styles, hidden=len(every) - len(shown))
        for shown, every in zip(panels, by_env.values(), strict=True)
    ]
    # A row grows until its legend fits beside it.
    lines = (sum(str(handle.get_label()).count("\n") + 1.5 for handle in legend) for legend in legends)
    heights = [max(_ROW_INCHES, _LEGEND_LINE_INCHES * count) for count in lines]
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(_WIDTH_INCHES, sum(heights) + _GAP_INCHES * (len(heights) - 1)))
        layout = {"hspace": _GAP_INCHES / np.mean(heights), "wspace": 0.08, "bottom": 0, "top": 1}
        rows = figure.subplots(
            len(by_env), 2, sharey="row", squeeze=False, height_ratios=heights, gridspec_kw=layout
        )
        for shown, legend, (by_steps, by_time) in zip(panels, legends, rows, strict=True):
            _draw_env(shown, styles, by_steps, by_time)
            by_time.legend(handles=legend, loc="upper left", bbox_to_anchor=(1.02, 1), borderaxespad=0)
        for suffix in ("png", "pdf"):
            figure.savefig(folder / f"curves.{suffix}", dpi=200, bbox_inches="tight")


def _best_that_fit(groups: list[Group]) -> list[Group]:
    """A tuning study has more groups than there are ways to draw a line."""

    def score(group: Group) -> float:
        return float(np.mean([run.score or 0 for run in group.counted])) if group.counted else -np.inf

    best = sorted(groups, key=score, reverse=True)[: len(_COLOURS) * len(_DASHES)]
    return [group for group in groups if group in best]


def _styles(groups: Sequence[Group]) -> Styles:
    """A label keeps its colour from env to env, while there are colours enough."""
    styles = {}
    is_crowded = len({group.label.short for group in groups}) > len(_COLOURS)
    for group in groups:
        neighbours = (each for each in groups if each.env_id == group.env_id or not is_crowded)
        labels = list(dict.fromkeys(each.label.short for each in neighbours))
        lap, index = divmod(labels.index(group.label.short), len(_COLOURS))
        styles[group] = {"color": _COLOURS[index], "linestyle": _DASHES[lap]}
    return styles


def _draw_env(groups: list[Group], styles: Styles, by_steps: Axes, by_time: Axes) -> None:
    curves = [run.curve for group in groups for run in group.runs if run.curve]
    longest = max((curve.seconds[-1] for curve in curves), default=0)
    unit, seconds = (
        ("hours", 3600) if longest > 10_800 else ("minutes", 60) if longest > 300 else ("seconds", 1)
    )
    sources = {curve.source for curve in curves}
    for group in groups:
        _draw_group(by_steps, group, lambda curve: curve.steps, styles[group])
        _draw_group(by_time, group, lambda curve: curve.seconds / seconds, styles[group])
    by_steps.set_title(groups[0].env_id, loc="left", fontweight="bold")
    by_steps.set(
        xlabel="Transitions", ylabel=f"{sources.pop().title()} return" if len(sources) == 1 else "Return"
    )
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(xlabel=f"Time ({unit})")
    for axes in (by_steps, by_time):
        axes.set_xlim(left=0)


def _draw_group(axes: Axes, group: Group, x_of: Any, style: dict[str, Any]) -> None:
    for run in group.runs:
        if run.left_out_because and run.curve:
            line = ":" if len(run.curve.returns) > 1 else "x"
            axes.plot(x_of(run.curve), run.curve.returns, line, color=style["color"], linewidth=0.9)
    curves: list[Curve] = group.curves
    if curves:
        x, mean, low, high = mean_curve(list(map(x_of, curves)), [curve.returns for curve in curves])
        axes.plot(x, mean, linewidth=1.5, marker="o" if len(x) == 1 else "", **style)
        axes.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)


def _legend_handles(groups: list[Group], styles: Styles, hidden: int) -> list[Line2D]:
    runs = [run for group in groups for run in group.runs]
    is_mixed = len({run.curve.source for run in runs if run.curve}) > 1
    handles = [Line2D([], [], label=_legend(group, is_mixed), **styles[group]) for group in groups]
    if any(run.left_out_because and run.curve for run in runs):
        handles.append(Line2D([], [], color="grey", linestyle=":", label="a run left out of the mean"))
    if hidden:
        handles.append(Line2D([], [], linestyle="", label=f"not drawn: {hidden:,} that scored lower"))
    return handles


def _legend(group: Group, name_the_source: bool) -> str:
    count, inexact = len(group.counted), sum(not run.exact for run in group.counted)
    notes = [
        plural(count, "seed") if count else "all left out",
        *([f"{inexact} inexact"] if inexact else []),
    ]
    notes += [curve.source for curve in group.curves[:1] if name_the_source]
    return textwrap.fill(f"{group.label.short} ({', '.join(notes)})", 44)
