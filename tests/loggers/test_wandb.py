"""Weights & Biases, offline."""

from types import SimpleNamespace

import pytest
from cases import INTERRUPTIBLE, PPO, WALK
from comparing import differences, progress, status


@pytest.mark.slow
def test_wandb_gets_one_run_across_a_resume(interrupt, train, tmp_path, monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    case, logging = [*PPO, *WALK, INTERRUPTIBLE], ["wandb.project=test", "wandb.mode=offline"]
    interrupt(200, *case, *logging)
    run = train(*case, *logging)

    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(run / 'wandb_id.txt').read_text()}.wandb"}
    records = [Record.FromString(data) for file in files for data in wandb_records(file.read_bytes())]
    steps = [record.history.step.num for record in records if record.HasField("history")]
    assert steps == [int(row["time/total_timesteps"]) for row in progress(run)]
    assert differences(run, train(*case, out="unlogged")) == []


def test_no_error_of_wandbs_ends_a_run(train, monkeypatch, capsys):
    import wandb

    def fail(*args, **kwargs):
        raise wandb.errors.CommError("the service is gone")

    def init(mode, **settings):
        return fail() if mode != "offline" else SimpleNamespace(step=0, log=fail, finish=fail)

    monkeypatch.setattr(wandb, "init", init)
    assert status(train(*PPO, *WALK, "wandb.project=test"))["state"] == "finished"
    warnings = capsys.readouterr().err
    assert "goes on offline" in warnings and warnings.count("may lack some of its scalars") == 1


def wandb_records(content):
    """The file is a LevelDB log. These are small enough to fit in its first block, after a 7-byte header."""
    position = 7
    while position < len(content):
        length = int.from_bytes(content[position + 4 : position + 6], "little")
        yield content[position + 7 : position + 7 + length]
        position += 7 + length
