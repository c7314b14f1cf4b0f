"""The text of an environment variable reaches the env, and none of the run's files."""

import json
import shutil
import stat
import sys
from pathlib import Path

import pytest
import yaml
from cases import INTERRUPTIBLE, PPO, TINY, WALK
from comparing import only_run, status
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from processes import Command
from secret_toys import TOKEN, TokenWalk, leaks
from sweeping import finish

import rlframe
from rlframe.cli import eval as eval_command
from rlframe.config import python_objects, secrets
from rlframe.config.compose import compose_job
from rlframe.config.job import revealed
from rlframe.errors import UsageError
from rlframe.runs.identity import new_path, run_id

CASE = [*PPO, "env.id=secret_toys.TokenWalk", "total_timesteps=200"]
FROM_THE_SHELL = "env.kwargs.token=${oc.env:TOKEN}"
TYPED = f"+hydra.job.env_set.WALK_TOKEN={TOKEN}"


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    yield
    as_in_a_new_process()


def as_in_a_new_process():
    secrets.forget(list(secrets._known))


def settings_of(*overrides):
    return compose_job([*TINY, *PPO, *WALK, *overrides]).settings


def test_a_run_holds_no_secret_and_asks_for_it_only_to_make_an_env(train, tmp_path, monkeypatch, capsys):
    run = train(*CASE, FROM_THE_SHELL, "name=${oc.env:TOKEN}", "env.eval_kwargs.token=x${oc.env:TOKEN}")
    eval_command.main([str(run), "--episodes", "1", "--save", "--json"])
    assert leaks(tmp_path) == [] and TOKEN not in "".join(capsys.readouterr())

    shipped = shutil.copytree(run / "best", tmp_path / "shipped")
    as_in_a_new_process()
    monkeypatch.delenv("TOKEN")
    agent = rlframe.load(shipped)
    assert agent.predict([0.0, 0.0])[0].shape == (1,)
    with pytest.raises(UsageError, match="TOKEN, which is not set"):
        agent.make_env()
    monkeypatch.setenv("TOKEN", "another")
    with pytest.raises(UsageError, match="TOKEN, which has another value"):
        agent.make_env()
    monkeypatch.setenv("TOKEN", TOKEN)
    assert agent.make_env().unwrapped.token == f"x{TOKEN}"


@pytest.mark.parametrize(
    "overrides",
    [
        [FROM_THE_SHELL],
        ["env.kwargs.url=https://me:${oc.env:TOKEN}@host/a"],
        ["+key=${oc.env:TOKEN}", "env.kwargs.token=${key}"],
        ["+which=TOKEN", "env.kwargs.token='${oc.env:${which}}'"],
        ["env.kwargs.login='${oc.decode:${oc.env:LOGIN}}'"],
        ["env.wrappers=[{_target_:toys.VisitBonus,scale:'${oc.env:TOKEN}'}]"],
        ["+callbacks.mine._target_=a.B", "+callbacks.mine.key=${oc.env:TOKEN}"],
        ["algo=sac", "+algo.replay_buffer_kwargs.key=${oc.env:TOKEN}"],
        ["env.id=${oc.env:TOKEN}"],
        ["wandb.project=${oc.env:TOKEN}"],
        [TYPED, "env.kwargs.token=${oc.env:WALK_TOKEN}"],
        [TYPED, "env.kwargs.token=${hydra:job.env_set.WALK_TOKEN}"],
        [TYPED, f"env.kwargs.token={TOKEN}"],
        ["hydra.job.env_copy=[TOKEN]", "env.kwargs.token=${hydra:job.env_set.TOKEN}"],
    ],
)
def test_every_way_from_a_variable_into_the_settings_gives_a_placeholder(overrides, monkeypatch):
    monkeypatch.setenv("LOGIN", f"{{user:ada,keys:[{TOKEN}]}}")
    job = compose_job([*WALK, *overrides])
    assert TOKEN not in f"{job.settings.to_dict()} {new_path(job, 1)}"

    as_in_a_new_process()
    monkeypatch.setenv("WALK_TOKEN", TOKEN)
    assert TOKEN in str(revealed(job.settings).to_dict())


@pytest.mark.slow
def test_a_saved_model_holds_no_secret_of_its_networks(train, tmp_path):
    extractor = "+algo.policy_kwargs.features_extractor_"
    own = [f"{extractor}class=secret_toys.TokenExtractor", f"{extractor}kwargs.token=${{oc.env:TOKEN}}"]
    run = train(*PPO, *WALK, "total_timesteps=48", *own)
    assert leaks(tmp_path) == []
    assert rlframe.load(run).model.policy_kwargs["features_extractor_kwargs"] == {"token": TOKEN}


@pytest.mark.slow
def test_wandb_gets_its_project_and_no_other_secret(train, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("PROJECT", "my-project")
    monkeypatch.setattr(sys, "argv", ["rlframe", TYPED])
    run = train(*CASE, TYPED, FROM_THE_SHELL, "wandb.project=${oc.env:PROJECT}", "wandb.mode=offline")
    assert leaks(tmp_path) == [] and leaks(run / "wandb", "my-project")


@pytest.mark.slow
def test_a_callback_gets_its_secret_back_from_a_checkpoint_that_lacks_it(interrupt, train, tmp_path):
    own = ["+callbacks.mine._target_=secret_toys.TokenCallback", "+callbacks.mine.token=${oc.env:TOKEN}"]
    run = interrupt(100, *CASE, FROM_THE_SHELL, INTERRUPTIBLE, *own)
    assert leaks(tmp_path) == []
    as_in_a_new_process()
    train(*CASE, FROM_THE_SHELL, INTERRUPTIBLE, *own)
    assert (status(run)["resumes"], status(run)["exact"], leaks(tmp_path)) == (1, True, [])


def test_a_node_of_a_larger_config_may_refer_to_a_secret_outside_it(tmp_path):
    env = {"id": "secret_toys.TokenWalk", "kwargs": {"token": "${key}"}}
    node = {"preset": "none", "algo": "a2c", "total_timesteps": 5, "callbacks": [], "env": env}
    rlframe.train(OmegaConf.create({"key": "${oc.env:TOKEN}", "rl": node}).rl)
    assert leaks(tmp_path) == []


def test_the_value_decides_the_identity(monkeypatch):
    first = run_id(settings_of(FROM_THE_SHELL))
    assert run_id(settings_of(FROM_THE_SHELL)) == first
    monkeypatch.setenv("TOKEN", "another")
    assert run_id(settings_of(FROM_THE_SHELL)) != first


def test_numbers_fixed_words_and_the_output_dir_stay_readable(monkeypatch, tmp_path):
    values = {"seed": "7", "device": "cpu", "env.normalize": "true", "output_dir": str(tmp_path / "scratch")}
    names = {key: key.upper().replace(".", "_") for key in values}
    for key, value in values.items():
        monkeypatch.setenv(names[key], value)
    typed = settings_of(*(f"{key}={value}" for key, value in values.items()))
    assert settings_of(*(f"{key}=${{oc.env:{name}}}" for key, name in names.items())) == typed


def test_bad_input_is_not_quoted():
    with pytest.raises(UsageError, match=r"seed='\$\{oc.env:TOKEN\}'"):
        settings_of("seed=${oc.env:TOKEN}")


@settings(max_examples=10)
@given(st.text(min_size=8), st.text("ab :'"), st.text("ab :'"))
def test_concealing_a_message_can_be_undone(text, before, after):
    as_in_a_new_process()
    made = secrets.placeholder("TOKEN", f"<{text}>")
    assert secrets.conceal(f"{before}<{text}>{after}") == f"{before}{made}{after}"
    assert secrets.conceal(made) == made and secrets.reveal([made]) == [f"<{text}>"]


@pytest.mark.parametrize("source", [TYPED, "hydra.job.env_copy=[WALK_TOKEN]"])
def test_an_error_that_quotes_a_variable_leaves_no_trace_of_it(source, train, tmp_path, monkeypatch):
    monkeypatch.setenv("WALK_TOKEN", TOKEN)
    monkeypatch.setattr(sys, "orig_argv", ["python", "-m", "rlframe", source])
    with pytest.raises(ConnectionError):
        train(*CASE, source, "env.kwargs.fails=true")
    run = only_run(tmp_path / "outputs")

    assert "refused '${secret:WALK_TOKEN@" in status(run)["error"] and leaks(tmp_path) == []
    holders = [file for file in (run / ".hydra").iterdir() if TOKEN in file.read_text()]
    assert {stat.S_IMODE(file.stat().st_mode) for file in holders} == ({0o600} if source == TYPED else set())


@pytest.mark.slow
def test_a_run_that_holds_the_text_itself_keeps_its_id(interrupt, train):
    """As every run of format 1 or 2 does."""
    run = interrupt(100, *CASE, INTERRUPTIBLE, f"env.kwargs.token={TOKEN}")
    identity = status(run)["id"]

    assert train(*CASE, INTERRUPTIBLE, FROM_THE_SHELL) == run
    assert [status(run)[key] for key in ("id", "state", "resumes")] == [identity, "finished", 1]
    assert rlframe.load(run).make_env().unwrapped.token == TOKEN


@pytest.mark.slow
def test_a_source_may_lie_under_a_variable(train, monkeypatch):
    monkeypatch.setenv("FIRST", first := str(train(*PPO, *WALK, "total_timesteps=48", out="elsewhere")))
    run = train(*PPO, *WALK, "total_timesteps=96", "continue_from=${oc.env:FIRST}")
    assert status(run)["first_step"] == 48 and leaks(run, first) == []


def test_env_pkl_holds_only_what_makes_the_env(tmp_path, monkeypatch):
    monkeypatch.setenv("UNRELATED", "unrelated-password")
    notebook = {"TokenWalk": TokenWalk, "key": TOKEN, "__name__": "__main__"}
    notebook["options"] = OmegaConf.create({"env": {"fails": False}, "database": "database-password"}).env
    code = """
from os import environ
log = []
def make():
    log.append("-".join(["made", "while", "training"]))
    return TokenWalk(key + environ.get("SUFFIX", ""), options.fails)
"""
    exec(code, notebook)
    run = rlframe.train([*TINY, *PPO, "total_timesteps=48", TYPED], env=notebook["make"])

    for text in (TOKEN, "unrelated-password", "database-password", "made-while-training"):
        assert text.encode() not in (run / "best/env.pkl").read_bytes()
    python_objects._envs.clear()
    monkeypatch.setenv("SUFFIX", "!")
    assert rlframe.load(run).make_env().unwrapped.token == f"{TOKEN}!"


@pytest.mark.parametrize("text", ["./hidden", "/project/hidden/", "../project/hidden"])
def test_a_secret_folder_is_concealed_however_its_path_was_written(text):
    marker = secrets.placeholder("DATA", text)
    assert secrets.conceal_path("hidden/a.csv", Path("/project")) == f"{marker}/a.csv"
    assert secrets.conceal_path("other/a.csv", Path("/project")) == "other/a.csv"


def test_env_pkl_leaves_out_a_credential_that_a_global_holds(monkeypatch):
    monkeypatch.setenv("WALK_API_KEY", TOKEN)
    notebook = {"TokenWalk": TokenWalk, "__name__": "__main__"}
    exec("import os\nKEY = 'Bearer ' + os.environ['WALK_API_KEY']", notebook)
    exec("def make(): return TokenWalk(KEY.split()[1])", notebook)
    monkeypatch.delenv("TOKEN")
    run = rlframe.train([*TINY, *PPO, "total_timesteps=48"], env=notebook["make"])

    assert leaks(run / "best") == []
    as_in_a_new_process()
    python_objects._envs.clear()
    assert rlframe.load(run).make_env().unwrapped.token == TOKEN


@pytest.mark.slow
def test_an_env_in_a_worker_is_saved_without_the_secret(interrupt, train, tmp_path):
    case = [*CASE, INTERRUPTIBLE, FROM_THE_SHELL, "env.id=secret_toys.HeaderWalk"]
    case += ["env.workers=1", "env.restore=snapshot"]
    run = interrupt(100, *case)
    assert leaks(tmp_path) == []
    assert train(*case) == run and status(run)["exact"] and leaks(tmp_path) == []


@pytest.mark.slow
def test_resume_takes_the_value_from_the_shell_again(interrupt, tmp_path, monkeypatch):
    run = interrupt(100, *CASE, INTERRUPTIBLE, FROM_THE_SHELL)
    monkeypatch.delenv("TOKEN")
    assert "TOKEN, which is not set" in finish(Command(["resume", run], tmp_path / "first.txt"), code=2)
    monkeypatch.setenv("TOKEN", TOKEN)
    finish(Command(["resume", run], tmp_path / "second.txt"))
    assert (status(run)["state"], status(run)["exact"], leaks(tmp_path)) == ("finished", True, [])


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["basic", "submitit_local"])
def test_a_sweep_its_logs_and_its_report_hold_no_secret(launcher, start, tmp_path):
    jobs = [f"+key={TOKEN}a,{TOKEN}b", "+hydra.job.env_set.WALK_TOKEN=${key}", "env.kwargs.token=${key}"]
    start("-m", *CASE, *jobs, "env.kwargs.fails=false,true", f"hydra/launcher={launcher}").wait()
    finish(Command(["status", "outputs"], tmp_path / "status.txt"))
    finish(Command(["report", "outputs", "--out", "report"], tmp_path / "report.txt"))

    states = sorted(json.loads(file.read_text())["state"] for file in tmp_path.rglob("status.json"))
    assert states == ["failed", "failed", "finished", "finished"]
    for file in leaks(tmp_path):  # the jobs' configs
        (private,) = (folder for folder in Path(file).parents if folder.name == ".submitit")
        assert file.endswith(".pkl") and stat.S_IMODE(private.stat().st_mode) == 0o700


@pytest.mark.slow
def test_a_study_holds_no_secret(start, tmp_path):
    study = ["-m", *CASE, "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2"]
    finish(start(*study, TYPED, "env.eval_kwargs.token=${oc.env:TOKEN}", "algo.gamma=interval(0.9,0.99)"))
    (best,) = tmp_path.rglob("best.yaml")
    assert yaml.safe_load(best.read_text())["hydra"]["job"]["env_set"] == {
        "WALK_TOKEN": "${oc.env:WALK_TOKEN}"
    }
    searched = [f"+key={TOKEN}a,{TOKEN}b", "+hydra.job.env_set.WALK_TOKEN=${key}", "env.kwargs.token=${key}"]
    assert "may be a secret" in finish(start(*study, *searched), code=2)
    assert leaks(tmp_path) == []
