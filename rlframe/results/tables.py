"""The tables of a report: one row a group, and one row a run."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rlframe.results.groups import Group, Score
from rlframe.results.statistics import bootstrap_interval, interquartile_mean
from rlframe.text import format_return, spreadsheet_cell

_STATISTICS: dict[str, Any] = {"mean": np.mean, "iqm": interquartile_mean}
_SCORES = {
    "last": "A run's score is its last evaluation's mean return, unless a note says otherwise.",
    "held-out": "A run's score is its mean return on fresh episodes, from `eval --save`.",
}


def write_tables(groups: Sequence[Group], unreadable: Sequence[str], score: Score, folder: Path) -> str:
    """Writes summary.csv, runs.csv and summary.md, and returns the Markdown."""
    summary = pd.DataFrame([_summary_row(group, score) for group in groups])
    runs = pd.DataFrame(
        {
            "env": group.env_id,
            "label": group.label.full,
            "seed": run.seed,
            "state": run.state,
            "exact": run.exact,
        }
        | {"score": run.score, "left_out_because": run.left_out_because, "path": str(run.folder)}
        for group in groups
        for run in sorted(group.runs, key=lambda run: run.seed)
    )
    for name, table in {"summary": summary, "runs": runs}.items():
        table.map(spreadsheet_cell).to_csv(folder / f"{name}.csv", index=False)
    markdown = _markdown(summary, groups, unreadable, score)
    (folder / "summary.md").write_text(markdown, encoding="utf-8")
    return markdown


def _summary_row(group: Group, score: Score) -> dict[str, Any]:
    scores = np.array([run.score for run in group.counted])
    row: dict[str, Any] = {"env": group.env_id, "label": group.label.full, "runs": len(scores)}
    for name, statistic in _STATISTICS.items():
        values = (statistic(scores), *bootstrap_interval(scores, statistic)) if len(scores) else [np.nan] * 3
        row |= dict(zip((name, f"{name}_low", f"{name}_high"), map(float, values), strict=True))
    return row | {
        "score": score if score == "held-out" else next((curve.source for curve in group.curves), None),
        "inexact": sum(not run.exact for run in group.counted),
        "unfinished": sum(run.state != "finished" for run in group.runs),
        "left_out": len(group.runs) - len(scores),
        "total_timesteps": group.settings["total_timesteps"],
    }


def _markdown(summary: pd.DataFrame, groups: Sequence[Group], unreadable: Sequence[str], score: Score) -> str:
    lines = [
        "| Env | Settings | Steps | Runs | Mean [95%] | Interquartile mean [95%] | Notes |",
        "|---|---|--:|--:|--:|--:|---|",
    ]
    for row in summary.to_dict("records"):
        notes = {
            f"includes {row['inexact']} inexact": row["inexact"],
            f"{row['left_out']} left out": row["left_out"],
            "training return: it has no evaluations": row["score"] == "training",
        }
        cells = [
            _escaped(row["env"]),
            _escaped(row["label"]),
            f"{row['total_timesteps']:,}",
            str(row["runs"]),
        ]
        cells += [_estimate(row[name], row[f"{name}_low"], row[f"{name}_high"]) for name in _STATISTICS]
        lines.append(
            f"| {' | '.join(cells)} | {'; '.join(note for note, applies in notes.items() if applies)} |"
        )
    lines += [
        "",
        _SCORES[score],
        "Intervals are percentile bootstraps over runs, and are too narrow with few seeds.",
    ]
    marked = [
        f"{run.folder}: "
        + (f"left out ({run.left_out_because})" if run.left_out_because else "inexact, and counted")
        for group in groups
        for run in group.runs
        if run.left_out_because or not run.exact
    ]
    if marked or unreadable:
        lines += [
            "",
            *(f"- {_escaped(line)}" for line in [*marked, *(f"unreadable: {u}" for u in unreadable)]),
        ]
    return "\n".join(lines) + "\n"


def _estimate(value: float, low: float, high: float) -> str:
    if np.isnan(value):
        return ""
    mean, *ends = (format_return(each, like=value).replace(",", "") for each in (value, low, high))
    return mean if np.isnan(low) else f"{mean} [{', '.join(ends)}]"


def _escaped(text: str) -> str:
    """An underscore inside a word is not markup."""
    return re.sub(r"[\\`*|<\[$~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
