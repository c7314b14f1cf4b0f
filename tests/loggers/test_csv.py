"""progress.csv across a resume."""

import numpy as np

from rlframe.loggers.csv import ProgressCsv
from rlframe.results.scores import read_curve
from rlframe.runs.folder import RunFolder


def test_progress_csv_goes_back_to_a_position_and_keeps_text_as_text(tmp_path):
    def write(**row):
        file.write(row, dict.fromkeys(row, ("",)))

    file = ProgressCsv(tmp_path / "progress.csv", None)
    write(a=1, note='=1+1,"x"')
    position = file.position()
    write(a=2, stale=3)
    file.close()
    file = ProgressCsv(tmp_path / "progress.csv", position)
    write(a=-4, b=np.float32(0.5))
    file.close()
    assert (tmp_path / "progress.csv").read_text().splitlines() == [
        "a,note,b",
        '1,"\'=1+1,""x""",',
        "-4,,0.5",
    ]


def test_a_long_text_survives_a_new_column_and_a_report(tmp_path):
    file = ProgressCsv(tmp_path / "progress.csv", None)
    for row in ({"long": "x" * 200_000}, {"time/total_timesteps": 7, "time/time_elapsed": 1, "late": 0.5}):
        file.write(row, dict.fromkeys(row, ("",)))
    assert "x" * 200_000 in (tmp_path / "progress.csv").read_text()
    assert read_curve(RunFolder(tmp_path), "late").values.tolist() == [0.5]
