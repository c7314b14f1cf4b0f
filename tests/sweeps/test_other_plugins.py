"""A sweeper and a launcher from PyPI drive rlframe."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from cases import INTERRUPTIBLE, WALK
from comparing import differences, only_run, status
from processes import TESTS, cli
from sweeping import QUICK, states, stored

import rlframe

pytestmark = pytest.mark.slow

# The plugins' releases up to 1.2.0 cannot be imported on Python 3.11. The rest is what they need.
PACKAGES = """
    hydra-nevergrad-sweeper==1.4.0.dev4 nevergrad==1.0.12 bayesian-optimization==1.4.0 cma==4.6.0
    directsearch==1.1 scikit-learn==1.9.1 narwhals==2.31.0 threadpoolctl==3.8.0
    hydra-rq-launcher==1.4.0.dev4 rq==1.11.1 fakeredis==1.7.1 redis==4.1.4
    Deprecated==1.3.1 wrapt==2.5.2 six==1.17.0
"""
# With its default optimiser, a thread of Nevergrad's keeps an interrupted process from exiting.
OPTIMISER = ["optimizer=RandomSearch", "budget=2", "num_workers=1", "maximize=true", "seed=0"]
RQ = ["hydra/launcher=rq", "hydra.launcher.redis.mock=true"]


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--target", folder, *PACKAGES.split()], check=True)
    return {"PYTHONPATH": f"{TESTS}:{folder}"}


@pytest.mark.slow
def test_nevergrad_gets_the_objective_and_its_runs_resume(plugins, tmp_path):
    settings = [*QUICK, *WALK, INTERRUPTIBLE]
    search = ["-m", *settings, "algo.gamma=interval(0.8,0.99)", "hydra/sweeper=nevergrad"]
    search += [f"hydra.sweeper.optim.{each}" for each in OPTIMISER]
    stopped = cli(*search, cwd=tmp_path, env=plugins | {"SIGNAL_AT": "200"})
    assert stopped.returncode == 143, stopped.stderr
    first = only_run(tmp_path / "outputs")

    result = cli(*search, cwd=tmp_path, env=plugins)
    assert result.returncode == 0 and "Best parameters" in result.stdout, result.stderr
    (found,) = tmp_path.glob("outputs/.sweeps/*/optimization_results.yaml")
    best = max(each["eval_return"] for each in stored(tmp_path / "outputs").values())
    assert yaml.safe_load(found.read_text())["best_evaluated_result"] == pytest.approx(best)
    gamma = yaml.safe_load((first / "config.yaml").read_text())["algo"]["gamma"]
    calm = rlframe.train([*settings, f"algo.gamma={gamma}", "output_dir=calm"])
    assert status(first)["resumes"] == 1 and differences(first, calm) == []


@pytest.mark.slow
def test_rq_runs_a_grid_and_resumes_a_stored_run(plugins, interrupt, tmp_path):
    stopped = interrupt(200, *QUICK, *WALK, INTERRUPTIBLE)
    recorder = "+hydra.callbacks.recorder._target_=sweep_toys.Recorder"
    for command in (["resume", "outputs"], ["-m", *QUICK, *WALK, INTERRUPTIBLE, "seed=0,1", recorder]):
        result = cli(*command, *RQ, cwd=tmp_path, env=plugins)
        assert result.returncode == 0, result.stdout + result.stderr
    assert states(tmp_path / "outputs") == ["finished"] * 2 and status(stopped)["resumes"] == 1
    events = [json.loads(line)[:2] for line in Path("events.jsonl").read_text().splitlines()]
    assert events == [["start", 1], ["COMPLETED", 1], ["sweep end"]]
