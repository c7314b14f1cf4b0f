"""Which score a report takes for the better one."""

from cases import PPO, WALK

from rlframe.cli import report


def test_a_metric_that_the_runs_minimised_is_reported_as_lower_is_better(train, capsys):
    minimised = ["callbacks.best_model.metric=success_rate", "callbacks.best_model.mode=min"]
    train(*PPO, *WALK, *minimised, "total_timesteps=48")
    report.main(["outputs", "--out", "paper", "--metric", "success_rate"])
    assert "Lower counts as better" in capsys.readouterr().out
