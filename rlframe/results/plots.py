"""The figures of a report: learning curves for each env, and the comparison across envs."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from rlframe.results.aggregate import Aggregate
from rlframe.results.groups import Group, Scoring, groups_by_env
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
    "axes.titlesize": 10,
    "grid.alpha": 0.25,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "text.parse_math": False,  # a $ in a run's name is text
}
Styles = dict[Group, dict[str, Any]]


def write_curves(groups: Sequence[Group], scoring: Scoring, folder: Path) -> dict[str, str]:
    """Draws a row for each env, with curves by steps and by time. Returns the colour of each method."""
    by_env = groups_by_env(groups)
    panels = [_best_that_fit(on_env, scoring.sign) for on_env in by_env.values()]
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
        _save(figure, folder / "curves")
    return {group.label.method: style["color"] for group, style in reversed(styles.items())}


def write_aggregate(
    aggregate: Aggregate, scoring: Scoring, curve_colours: dict[str, str], folder: Path
) -> None:
    """Draws the interquartile means, the performance profiles, and the best method against each other."""
    scores, pairs = aggregate.scores, aggregate.improvements
    colours, best = {label: curve_colours.get(label, "") for label in scores["label"]}, scores["label"][0]
    if len(set(colours.values()) - {""}) < len(colours):  # the curves' colours would not tell them apart
        colours = dict(zip(colours, _COLOURS, strict=False))
    measure = f"Normalised {scoring.name}" + (", 1 at the lowest" if scoring.mode == "min" else "")
    with matplotlib.rc_context(_STYLE):
        panels = 3 if len(pairs) else 2
        figure = Figure(figsize=(3 * panels, _ROW_INCHES))
        means, profiles, *rest = figure.subplots(
            1, panels, gridspec_kw={"wspace": 0.32, "bottom": 0, "top": 1}
        )
        _draw_intervals(means, scores, "iqm", colours)
        means.set_yticks(range(len(scores)), [_wrapped(label) for label in scores["label"]])
        means.set(
            title="Interquartile mean", xlabel=_wrapped(f"{measure}, on {plural(scores['tasks'][0], 'task')}")
        )
        for label, own in aggregate.profiles.groupby("label", sort=False):
            x, colour = own["threshold"], colours[label]
            profiles.step(x, own["share"], where="post", color=colour, linewidth=1.5)
            profiles.fill_between(
                x, own["share_low"], own["share_high"], step="post", color=colour, alpha=0.18, linewidth=0
            )
        profiles.set(title="Performance profile", xlabel="Normalised score", ylabel="Share of runs above it")
        for chances in rest:
            _draw_intervals(chances, pairs[pairs["label"] == best], "probability", colours, by="against")
            chances.axvline(0.5, color="grey", linewidth=0.8, linestyle="--")
            chances.set_yticks(range(1, len(scores)), [_wrapped(label) for label in scores["label"][1:]])
            chances.tick_params(labelleft=False, labelright=True)
            chances.set(title="Probability of improvement", xlim=(-0.03, 1.03), ylim=means.get_ylim())
            chances.set_xlabel(_wrapped(f"Chance of a win for {best}"))
        _save(figure, folder / "aggregate")


def _draw_intervals(axes: Axes, rows: Any, name: str, colours: dict[str, str], by: str = "label") -> None:
    """Draws the column `name` with its interval. A method has the same height and colour in every panel."""
    for row in rows.to_dict("records"):
        y, low, high = list(colours).index(row[by]), row[f"{name}_low"], row[f"{name}_high"]
        axes.fill_between([low, high], y - 0.25, y + 0.25, color=colours[row[by]], alpha=0.45, linewidth=0)
        axes.vlines(row[name], y - 0.25, y + 0.25, color=colours[row[by]], linewidth=2)
    axes.set_ylim(len(colours) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")


def _wrapped(label: str) -> str:
    return textwrap.fill(label, 36, max_lines=2, placeholder=" …")


def _save(figure: Figure, stem: Path) -> None:
    box = figure.get_tightbbox().padded(0.1)  # bbox_inches="tight" would draw each file twice
    for suffix in (".png", ".pdf"):
        figure.savefig(stem.with_suffix(suffix), dpi=200, bbox_inches=box)


def _best_that_fit(groups: list[Group], sign: int) -> list[Group]:
    """The best groups, as many as there are line styles. A tuning study can have many more."""

    def score(group: Group) -> float:
        return sign * float(group.scores.mean()) if group.counted else -np.inf

    best = sorted(groups, key=score, reverse=True)[: len(_COLOURS) * len(_DASHES)]
    return [group for group in groups if group in best]


def _styles(groups: Sequence[Group]) -> Styles:
    """Gives a label the same colour on every env, as long as there are enough colours."""
    styles = {}
    is_crowded = len({group.label.short for group in groups}) > len(_COLOURS)
    for group in groups:
        neighbours = (each for each in groups if each.env_id == group.env_id or not is_crowded)
        labels = list(dict.fromkeys(each.label.short for each in neighbours))
        dashes, index = divmod(labels.index(group.label.short), len(_COLOURS))
        styles[group] = {"color": _COLOURS[index], "linestyle": _DASHES[dashes]}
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
    by_steps.set(xlabel="Transitions", ylabel=_y_label(sources))
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(xlabel=f"Time ({unit})")
    for axes in (by_steps, by_time):
        axes.set_xlim(left=0)


def _y_label(sources: set[str]) -> str:
    if sources <= {"evaluation", "training"}:
        return f"{sources.pop().title()} return" if len(sources) == 1 else "Return"
    return ",\n".join(sorted(sources))


def _draw_group(axes: Axes, group: Group, x_of: Any, style: dict[str, Any]) -> None:
    """Draws the counted runs' mean with its interval, and a dotted line for each run that is left out."""
    for run in group.runs:
        if run.left_out_because and run.curve:
            line = ":" if len(run.curve.values) > 1 else "x"
            axes.plot(x_of(run.curve), run.curve.values, line, color=style["color"], linewidth=0.9)
    seeds = [[(x_of(run.curve), run.curve.values) for run in forks if run.curve] for forks in group.seeds]
    if any(seeds):
        x, mean, low, high = mean_curve(list(filter(None, seeds)))
        axes.plot(x, mean, linewidth=1.5, marker="o" if len(x) == 1 else "", **style)
        axes.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)
        if len(x) == 1:  # a band would have no width
            axes.vlines(x, low, high, color=style["color"], alpha=0.4, linewidth=3)


def _legend_handles(groups: list[Group], styles: Styles, hidden: int) -> list[Line2D]:
    runs = [run for group in groups for run in group.runs]
    is_mixed = len({run.curve.source for run in runs if run.curve}) > 1
    handles = [Line2D([], [], label=_legend_text(group, is_mixed), **styles[group]) for group in groups]
    if any(run.left_out_because and run.curve for run in runs):
        handles.append(Line2D([], [], color="grey", linestyle=":", label="a run left out of the mean"))
    if hidden:
        handles.append(Line2D([], [], linestyle="", label=f"not drawn: {hidden:,} that scored worse"))
    return handles


def _legend_text(group: Group, name_the_source: bool) -> str:
    runs, seeds = len(group.counted), len(group.seeds)
    notes = [plural(seeds, "seed") if runs else "all left out"]
    if seeds < runs:
        notes.append(f"{runs} forks")
    if inexact := sum(not run.exact for run in group.counted):
        notes.append(f"{inexact} inexact")
    if name_the_source and group.source:
        notes.append(group.source)
    return textwrap.fill(f"{group.label.short} ({', '.join(notes)})", 44)
