"""How the sources that a run starts from enter its identity."""

import shutil
from pathlib import Path

import pytest
from recording import record

from rlframe import RlframeError
from rlframe.config.compose import compose_job
from rlframe.runs.identity import learning_settings, run_id


def identity(*overrides):
    return run_id(compose_job(overrides).settings)


def test_the_identity_follows_the_content_whatever_the_path(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    record().save("a.npz")
    first, odd = identity("buffer.prefill=a.npz"), "mes démos/lr=0.1 (b).npz"
    Path(odd).parent.mkdir()
    shutil.copy("a.npz", odd)
    shutil.copy("a.npz", "a,b.npz")

    for path in (odd, f"~/{odd}", f"[{odd}]", "a,b.npz"):
        assert identity(f"buffer.prefill={path}") == first
    assert identity(f"buffer.prefill=[a.npz, {odd}]") not in (first, identity())
    record(seed=1).save("a.npz")
    assert identity("buffer.prefill=a.npz") != first


def test_unset_sources_stay_out_of_the_identity():
    keys = learning_settings(compose_job(["buffer.prefill=[]"]).settings)

    assert not keys.keys() & {"buffer.prefill", "continue_from", "init_from"}


def test_an_on_policy_run_notes_a_prefill_and_is_the_same_run():
    job = compose_job(["algo=ppo", "buffer.prefill=nowhere.npz", "buffer.size=10"])

    assert job.notes == ["ppo keeps no replay buffer, so the buffer settings have no effect."]
    assert run_id(job.settings) == identity("algo=ppo")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("buffer.prefill=nowhere.npz", "nowhere.npz does not exist"),
        ("buffer.prefill=minari:walk/none-v0", "no Minari dataset walk/none-v0"),
        ("buffer.prefill=.", "not a run folder"),
        ("continue_from=.", "not a run folder"),
        ("init_from=.", "holds no model.zip"),
        ("init_from=[a,b]", "expected a path"),
    ],
)
def test_a_source_that_is_not_there_is_explained(override, message):
    with pytest.raises(RlframeError, match=message):
        compose_job([override])
