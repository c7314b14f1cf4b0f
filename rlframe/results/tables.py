"""The tables of a report, as CSV, Markdown and LaTeX."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rlframe.results.aggregate import Aggregate
from rlframe.results.dataframes import STATISTICS, Results
from rlframe.results.groups import Scoring
from rlframe.results.scores import RETURN
from rlframe.text import format_return, plural, spreadsheet_cell

# pandas escapes LaTeX's special characters, but not these, which a text font would print as other symbols.
_LATEX_SYMBOLS = str.maketrans({"<": "$<$", ">": "$>$", "|": "$|$", "…": r"\dots{}"})

Table = tuple[dict[str, str], list[list[str]]]
"""The headings, each with its alignment ("l" for text and "r" for numbers), and the rows."""


def write_tables(results: Results, aggregate: Aggregate | None, notes: list[str], folder: Path) -> str:
    """Writes all tables, and returns the Markdown. `notes` belong to the comparison across tasks."""
    frames = {"summary": results.summary, "runs": results.runs, "curves": results.curves}
    if aggregate:
        frames |= {"aggregate": aggregate.scores, "profiles": aggregate.profiles}
        frames["improvement"] = aggregate.improvements
    for name, frame in frames.items():
        _without_formulas(frame).to_csv(folder / f"{name}.csv", index=False)
    tables = [_summary_table(results.summary), *(_aggregate_tables(aggregate) if aggregate else ())]
    remarks = [*_explain_scores(results.scoring).splitlines(), *notes]
    comments = "".join(f"% {' '.join(remark.split())}\n" for remark in remarks)
    (folder / "summary.tex").write_text(comments + "\n".join(map(_latex, tables)), encoding="utf-8")
    parts = [_markdown(tables[0]), _explain_scores(results.scoring), "\n".join(_list_special_runs(results))]
    parts += [*map(_markdown, tables[1:]), "\n".join(map(_escape_markdown, notes))]
    markdown = "\n\n".join(filter(None, parts)) + "\n"
    (folder / "summary.md").write_text(markdown, encoding="utf-8")
    return markdown


def _without_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    """Quotes the headings and text cells that a spreadsheet would run as formulas."""
    frame = frame.copy()
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        frame[name] = frame[name].map(spreadsheet_cell)
    return frame.rename(columns=spreadsheet_cell)


def _summary_table(summary: pd.DataFrame) -> Table:
    headings = {"Env": "l", "Settings": "l", "Steps": "r", "Runs": "r", "Mean [95%]": "r"}
    rows = [
        [row["env"], row["label"], _format_steps(row), str(row["runs"])]
        + [_format_estimate(row, name) for name in STATISTICS]
        + [row["notes"]]
        for row in summary.to_dict("records")
    ]
    return headings | {"Interquartile mean [95%]": "r", "Notes": "l"}, rows


def _format_steps(row: dict[Any, Any]) -> str:
    return " to ".join(dict.fromkeys(f"{row[name]:,}" for name in ("fewest_steps", "most_steps")))


def _aggregate_tables(aggregate: Aggregate) -> Iterator[Table]:
    headings = {"Across tasks": "l", "Tasks": "r", "Seeds": "r", "Interquartile mean [95%]": "r"}
    yield (
        headings | {"Mean [95%]": "r", "Median [95%]": "r"},
        [
            [row["label"], str(row["tasks"]), str(row["seeds"])]
            + [_format_estimate(row, name, decimals=2) for name in ("iqm", "mean", "median")]
            for row in aggregate.scores.to_dict("records")
        ],
    )
    if pairs := aggregate.improvements.to_dict("records"):
        yield (
            {"A run of": "l", "beats one of": "l", "with probability [95%]": "r"},
            [
                [row["label"], row["against"], _format_estimate(row, "probability", decimals=2)]
                for row in pairs
            ],
        )


def _format_estimate(row: dict[Any, Any], name: str, decimals: int | None = None) -> str:
    """Writes a statistic as "value [low, high]". By default, the value's size decides the precision."""
    value, low, high = (row[name + suffix] for suffix in ("", "_low", "_high"))

    def text(number: float) -> str:
        if decimals:
            return f"{number:.{decimals}f}"
        is_tiny = 0 < abs(value) < 0.01  # as a loss or a learning rate may be
        return f"{number:.2e}" if is_tiny else format_return(number, like=value).replace(",", "")

    if np.isnan(value):
        return ""
    return text(value) if np.isnan(low) else f"{text(value)} [{text(low)}, {text(high)}]"


def _explain_scores(scoring: Scoring) -> str:
    name = _escape_markdown(scoring.metric)
    if scoring.score == "held-out":
        what = f"its best model's mean {name} on fresh episodes, unless its label names another model"
    elif scoring.metric == RETURN:
        what = "its last evaluation's mean return, unless a note says otherwise"
    else:
        what = f"the last value that it logged of {name}"
    return (
        f"A run's score is {what}. {'Higher' if scoring.mode == 'max' else 'Lower'} counts as better.\n"
        "Intervals are percentile bootstraps over independent seeds, and are too narrow with few of those."
    )


def _list_special_runs(results: Results) -> Iterator[str]:
    """A Markdown list of the runs that are left out, inexact or unreadable."""
    for run in (run for group in results.groups for run in group.runs):
        if run.left_out_because or not run.exact:
            mark = f"left out ({run.left_out_because})" if run.left_out_because else "inexact, and counted"
            yield f"- {_escape_markdown(f'{run.folder}: {mark}')}"
    if results.trials and not results.scoring.trials:
        yield f"- {plural(len(results.trials), 'tuning trial')} left out; --trials counts them"
    yield from (f"- {_escape_markdown(f'unreadable: {line}')}" for line in results.unreadable)


def _markdown(table: Table) -> str:
    headings, rows = table
    cells = (
        [
            _escape_markdown(cell) if side == "l" else cell
            for cell, side in zip(row, headings.values(), strict=True)
        ]
        for row in rows
    )
    rule = "|".join("---" if side == "l" else "--:" for side in headings.values())
    return "\n".join(
        [f"| {' | '.join(headings)} |", f"|{rule}|", *(f"| {' | '.join(row)} |" for row in cells)]
    )


def _escape_markdown(text: str) -> str:
    """Makes users' text appear as it is, on one line. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*|<\[$~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _latex(table: Table) -> str:
    """A table for the booktabs package, without its empty columns."""
    headings, rows = table
    frame = pd.DataFrame(rows, columns=list(headings))
    frame = frame.loc[:, frame.ne("").any()]
    style = frame.style.hide().format_index(escape="latex", axis="columns")
    for heading in frame:
        style.format(_latex_text if headings[heading] == "l" else _latex_number, heading, escape="latex")
    return style.to_latex(column_format="".join(headings[heading] for heading in frame), hrules=True)


def _latex_text(cell: Any) -> str:
    text = " ".join(cell.split()).translate(_LATEX_SYMBOLS)
    # LaTeX would read a leading [ or * as an argument of the \\ that ends the row before.
    return "{}" + text if text.startswith(("[", "*")) else text


def _latex_number(cell: Any) -> str:
    return re.sub(r"(?<!e)-(?=\d)", "$-$", cell)
