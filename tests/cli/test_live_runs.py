"""The verbs read a run that goes on replacing its models and checkpoints."""

import json

import numpy as np
import pytest
from cases import PPO, SAC, WALK
from processes import wait_until

from rlframe.cli import eval as eval_verb
from rlframe.cli import export
from rlframe.errors import UsageError


@pytest.mark.slow
def test_eval_and_export_outlast_rotation(start, tmp_path, capsys):
    fast = ["callbacks.checkpoint.every=3", "callbacks.checkpoint.keep=1", "buffer.size=12"]
    ties = [
        "algo.learning_starts=1e9",
        "callbacks.eval.every=30",
        "callbacks.eval.episodes=1",
    ]  # each is a new best
    command = start(*SAC, *fast, *ties, "total_timesteps=1e9")
    run = wait_until(lambda: list(tmp_path.glob("outputs/*/*/*/best")))[0].parent
    steps = []
    for attempt in range(25):
        export.main([str(run), "--out", f"{attempt}.npz"])
        assert len(np.load(f"{attempt}.npz")["rewards"]) == 12
        capsys.readouterr()
        eval_verb.main([str(run), "--json", "--episodes", "1", "--model", "all" if attempt % 2 else "best"])
        steps.append(json.loads(capsys.readouterr().out)["step"])
    assert command.wait(0) is None and steps[-1] > steps[0]


def test_eval_save_explains_a_folder_that_it_cannot_write_to(train, monkeypatch):
    def read_only(path, *_, **__):
        raise OSError(30, "Read-only file system", str(path))

    run = train(*PPO, *WALK, "total_timesteps=48")
    monkeypatch.setattr("pathlib.Path.write_text", read_only)  # permissions do not bind root
    with pytest.raises(UsageError, match=r"Cannot write .*held_out\.json: Read-only"):
        eval_verb.main([str(run), "--episodes", "1", "--save"])
