"""`rlframe.train` from Python: dicts, composed configs, and envs that have no import path."""

import runpy
import subprocess
import sys
import types
from functools import partial
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
import toys
from cases import INTERRUPTIBLE
from comparing import only_run, status
from omegaconf import OmegaConf
from processes import ENVIRONMENT, Command
from sweeping import QUICK, finish, stored, write

import rlframe
from rlframe.config.compose import compose_job
from rlframe.config.overrides import overrides_from
from rlframe.config.python_objects import id_for_env
from rlframe.errors import UsageError
from rlframe.runs.folder import RunFolder

CELL = """
import toys
LENGTH, MADE = 9, []
def bonus():
    return 1.0
class Maze(toys.Walk):
    def __init__(self):
        super().__init__(length=LENGTH)
        MADE.append(1)
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + bonus(), *rest
"""


@pytest.fixture
def notebook(monkeypatch):
    """Runs a cell, and returns the namespace that all cells share."""
    module = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)

    def run(cell):
        exec(cell, vars(module))
        return module

    return run


def test_a_dict_names_the_run_that_the_same_overrides_do():
    settings = {
        "algo": {"name": "ppo", "policy_kwargs": {"net_arch": ["${width}"], "activation_fn": torch.nn.ELU}},
        "algo.learning_rate": {"schedule": "linear", "start": np.float64(1e-3)},
        "env": "cartpole",
        "env.kwargs": {"label": "it's 1.10"},
        "callbacks": {"eval": {"every": 5}, "mine": {"_target_": "a.B"}},
        "output_dir": Path("my runs"),
        "width": 8,
    }
    words = ["algo=ppo", "env=cartpole", "algo.policy_kwargs.net_arch=[8]", "algo.learning_rate=lin_1e-3"]
    words += ["algo.policy_kwargs.activation_fn=torch.nn.modules.activation.ELU", "output_dir=my runs"]
    words += ['env.kwargs.label="it\'s 1.10"', "callbacks.eval.every=5", "+callbacks.mine._target_=a.B"]
    assert compose_job(overrides_from(settings)).settings == compose_job(words).settings


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"overrides": {"algo": {"gama": 0.9}}}, "Did you mean algo.gamma"),
        ({"overrides": OmegaConf.create({"sed": 1})}, "Did you mean seed"),
        ({"overrides": {"algo.learning_rate": lambda left: 1e-3}}, "cannot be stored in a config"),
        ({"env": toys.Walk()}, "not an instance of Walk"),
    ],
)
def test_bad_input_from_python_is_explained(arguments, says, tmp_path):
    with pytest.raises(UsageError, match=says):
        rlframe.train(**arguments)
    assert list(tmp_path.iterdir()) == []


def test_every_way_of_giving_the_settings_finds_one_run():
    run = rlframe.train([*QUICK, "env.id=toys.Walk"])
    with hydra.initialize_config_module("rlframe.conf", version_base="1.3"):
        config = hydra.compose("config", QUICK)
        assert rlframe.train(config, env=toys.Walk) == rlframe.train(QUICK, env=toys.Walk) == run
    assert config.env.id == "Pendulum-v1"
    assert rlframe.train(OmegaConf.to_container(config, resolve=True), env=toys.Walk) == run
    assert rlframe.train(OmegaConf.load(run / "config.yaml")) == run


SCRIPT = """
    import hydra, rlframe

    @hydra.main("conf", "main", version_base="1.3")
    def main(config):
        print("run:", rlframe.train(config))

    main()
"""


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("defaults", ["config", "algo: sac, env: pendulum, callbacks: [eval]"])
def test_a_script_of_ones_own_composes_rlframes_groups(defaults, monkeypatch, capsys, tmp_path):
    write("script.py", SCRIPT)
    write("conf/main.yaml", f"defaults: [{defaults}, _self_]\nhydra: {{searchpath: [pkg://rlframe.conf]}}")
    settings = [
        "algo=ppo",
        "env.id=toys.Walk",
        "++total_timesteps=32",
        "algo.rollout_size=32",
        "algo.n_epochs=1",
    ]
    quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    monkeypatch.setattr(sys, "argv", ["script.py", *settings, *quiet])
    runpy.run_path(str(tmp_path / "script.py"), run_name="__main__")
    run = Path(capsys.readouterr().out.rpartition("run: ")[2].strip())
    assert run == rlframe.train(settings) and "algo=ppo" in (run / ".hydra/overrides.yaml").read_text()


@pytest.mark.slow
def test_a_script_of_ones_own_can_use_rlframes_sweeper(tmp_path):
    write("script.py", SCRIPT.replace('"conf", "main"', '"pkg://rlframe.conf", "config"'))
    write("conf/env/walk.yaml", "defaults: [base/common, _self_]\nid: toys.Walk")
    sweep = ["-m", *QUICK, "env=walk", "seed=0,1", "hydra/sweeper=grid"]
    command = [sys.executable, "script.py", *sweep]
    output = subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert output.count("run: /") == len(stored(tmp_path / "outputs")) == 2


def test_an_envs_name_follows_its_code_and_the_values_that_it_reads(notebook):
    original = id_for_env(notebook(CELL).Maze)
    notebook("Maze(); unrelated = 1")
    assert id_for_env(notebook(f"\n\n# again\n{CELL}").Maze) == original
    cells = [CELL.replace("reward + ", "reward - "), CELL.replace("1.0", "2.0"), f"{CELL}LENGTH = 10"]
    factories = [
        "lambda: Maze()",
        "lambda n=1: Maze()",
        "(lambda n: lambda: [n])(1)",
        "(lambda n: lambda: [n])(2)",
    ]
    names = [id_for_env(notebook(cell).Maze) for cell in cells]
    names += [id_for_env(notebook(f"make = {factory}").make) for factory in factories]
    names += [id_for_env(partial(toys.Walk, length=length)) for length in (np.array(3), np.array(4))]
    assert len({original, *names}) == 1 + len(names)


@pytest.mark.slow
def test_a_notebooks_env_resumes_elsewhere_and_a_new_definition_is_a_new_run(notebook, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(rlframe.Interrupted):
        patch.setenv("SIGNAL_AT", "200")
        rlframe.train([*QUICK, INTERRUPTIBLE], env=notebook(CELL).Maze)
    run = only_run(tmp_path / "outputs")
    finish(Command(["resume", run], tmp_path / "resume.txt"))
    assert (status(run)["state"], status(run)["resumes"]) == ("finished", 1)

    assert ("module", "toys") in RunFolder(run).read_inputs().inputs  # which Maze builds on
    assert rlframe.train([*QUICK, INTERRUPTIBLE], env=notebook(CELL).Maze) == run
    other = rlframe.train([*QUICK, INTERRUPTIBLE], env=notebook(CELL.replace("1.0", "50.0")).Maze)
    assert status(other)["eval_return"] > status(run)["eval_return"] + 100


@pytest.mark.slow
def test_a_redefined_class_that_the_settings_name_is_a_new_run(notebook, capsys):
    settings = [*QUICK, "env.id=__main__.Maze"]
    notebook(CELL)
    run = rlframe.train(settings)
    notebook(CELL)
    assert rlframe.train(settings) == run
    notebook(CELL.replace("reward + ", "reward - "))
    assert rlframe.train(settings) != run and "__main__.Maze changed after" in capsys.readouterr().out
