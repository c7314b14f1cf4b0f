"""Planning a sweep. Nothing here trains."""

import itertools

import pytest
from sweeping import planner_for, write

from rlframe.cli import app
from rlframe.config.hydra_internals import create_hydra
from rlframe.config.overrides import choices_of, parse
from rlframe.errors import UsageError


def plan(sweep):
    return planner_for().runs(list(itertools.product(*map(choices_of, parse(sweep.split())))))


@pytest.mark.parametrize(
    ("sweep", "says"),
    [
        ("+env.eval_kwargs.g=2,20", "env.eval_kwargs.g made no difference"),
        ("algo=ppo buffer.size=10,20", "buffer.size made no difference"),
        ("seed=0,1 callbacks.eval.deterministic=true,false", r"\. callbacks.eval.deterministic made no"),
        ("seed=1,1", "repeats one value"),
    ],
)
def test_a_swept_key_that_makes_no_difference_is_refused(sweep, says):
    with pytest.raises(UsageError, match=says):
        plan(sweep)


def test_a_sweeper_that_would_search_for_the_worst_return_is_refused():
    write("conf/hydra/sweeper/other.yaml", "_target_: hydra_plugins.other.Sweeper\noptim: {maximize: false}")
    with pytest.raises(UsageError, match=r"Add hydra\.sweeper\.optim\.maximize=true"):
        app.launch(create_hydra(), "config", ["hydra/sweeper=other"], multirun=True)


def test_a_swept_key_may_matter_for_some_jobs_only():
    assert len(plan("algo=ppo,sac buffer.size=10,20 algo.gamma=0.9,9e-1")) == 3
