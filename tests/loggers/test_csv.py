"""progress.csv across a resume."""

import numpy as np

from rlframe.loggers.csv import ProgressCsv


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
