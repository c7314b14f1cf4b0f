"""A longer budget, from the run's shorter twin."""

import json

import pytest
from cases import ALGORITHMS, DISCRETE, DQN, FILM, LINEAR, NORMALIZED, PPO, SAC, STACKED, TINY, WALK
from comparing import buffer_rows, contents, differences, only_run, plain, policy, status, weights
from processes import cli

import rlframe
from rlframe.runs.folder import RunFolder

SHORT = "total_timesteps=200"  # which is no multiple of any interval
TIES = "algo.learning_rate=0"  # so that each evaluation, even the last one, displaces the best model
NO_EXPLORATION_SCHEDULE = "algo.exploration_initial_eps=0.05"


def files(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def top(run):
    return {path.name: plain(policy(path)) for path in run.glob("top/*")}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    "case",
    [
        [*PPO, *WALK, NORMALIZED, TIES, "total_timesteps=270", "callbacks.best_model.keep=2"],
        [*SAC, *WALK, NORMALIZED, STACKED],
        ALGORITHMS["sac-her"],
        ALGORITHMS["a2c"],
        ALGORITHMS["ars"],
        [*DQN, *FILM, STACKED, NO_EXPLORATION_SCHEDULE, "threads=1"],
    ],
)
def test_a_longer_run_from_its_twin_is_the_run_from_step_0(case, train):
    twin = train(*case, SHORT)
    before, longer = files(twin), train(*case)
    from_zero = train(*case, out="alone")
    assert status(longer)["twin"] == {"id": status(twin)["id"], "step": status(twin)["step"]}
    assert not differences(longer, from_zero) and top(longer) == top(from_zero)
    assert files(twin) == before and "of its shorter twin" in (longer / "train.log").read_text()


@pytest.mark.slow
def test_the_best_model_that_the_twins_last_evaluation_displaced_comes_back(train):
    case = [*SAC, *WALK, TIES, "callbacks.eval.every=150", "callbacks.best_model.metric=success_rate"]
    twin = train(*case, SHORT)
    assert json.loads((twin / "best/best.json").read_text())["step"] == 201
    longer = train(*case, "total_timesteps=230", "callbacks.best_model.mode=max")
    assert (
        contents(longer)["evaluations"]
        == contents(train(*case, "total_timesteps=230", out="alone"))["evaluations"]
    )
    assert json.loads((longer / "displaced/best.json").read_text())["step"] == 150


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "only_longer", "says"),
    [
        ([*PPO, *WALK, LINEAR], [], "algo.learning_rate follows a schedule"),
        ([*DQN, *DISCRETE, "algo.exploration_fraction=null"], [], "algo.exploration_fraction"),
        ([*PPO, *WALK, "+callbacks.mine._target_=toy_learners.NewStd"], [], "callbacks.mine may read"),
        ([*PPO, *WALK], ["callbacks.eval.episodes=3"], "its callbacks.eval.episodes differed"),
        ([*PPO, *WALK], ["threads=2"], "threads changed from 1 to 2"),
        ([*SAC, *WALK, "callbacks.checkpoint.save_replay_buffer=false"], [], "buffer was not saved"),
    ],
)
def test_what_stands_in_the_way_is_named_and_extend_goes_on_all_the_same(case, only_longer, says, train):
    twin = train(*case, SHORT)
    longer = train(*case, *only_longer)
    log = (longer / "train.log").read_text()
    assert says in log and "add extend=true" in log
    assert status(longer)["twin"] is None and status(longer)["exact"]
    assert weights(longer / "final") == weights(train(*case, *only_longer, out="alone") / "final")
    extended = train(*case, *only_longer, "extend=true")
    assert extended != longer and status(extended)["twin"]["id"] == status(twin)["id"]
    assert status(extended)["extended_from"] == [200] or not status(extended)["exact"]


@pytest.mark.slow
def test_an_env_that_does_not_come_back_sends_the_run_to_step_0(train):
    case = [*PPO, "env.id=toys.OpaqueUnrepeatableWalk"]
    train(*case, SHORT)
    longer = train(*case)
    assert (status(longer)["twin"], status(longer)["exact"]) == (None, True)
    assert "not repeatable" in (longer / "train.log").read_text()


@pytest.mark.slow
def test_extending_makes_room_in_a_fraction_and_a_restart_takes_no_twin(train):
    case = ["algo=sac", "algo.learning_starts=50", "algo.batch_size=8", "algo.replay_ratio=0.1", *WALK]
    runs = [train(*case, "buffer=fraction", *more) for more in ([SHORT], ["extend=true"])]
    short, long = (
        buffer_rows(RunFolder(run), run / "checkpoints" / str(status(run)["step"])) for run in runs
    )
    assert len(long) == 140 and (long[:67] == short).all()
    train(*PPO, *WALK, SHORT)
    assert status(train(*PPO, *WALK, "restart=true"))["twin"] is None


@pytest.mark.slow
def test_a_kill_at_any_point_of_starting_from_a_twin_leaves_no_trace(train, start, tmp_path):
    case = [*SAC, *WALK]
    train(*case, SHORT)
    kills = 0
    while start(*case, kill_at=("fsync", 2 + 9 * kills)).wait():
        kills += 1
        assert kills < 40
    longer = train(*case)
    train(*case, out="alone")
    assert kills > 3 and status(longer)["twin"] and not differences(longer, only_run(tmp_path / "alone"))


@pytest.mark.slow
def test_an_extended_sweep_is_one_group_of_whole_curves(tmp_path):
    sweep = ["-m", *TINY, *PPO, *WALK, LINEAR, "seed=0,1", "hydra.sweeper.preflight=false"]
    for seed in range(2):
        rlframe.train([*sweep[1:-2], SHORT, f"seed={seed}"])
    result = cli(*sweep, "extend=true", cwd=tmp_path)
    assert "2 runs will start from a twin of 200 steps, and be marked as extended" in result.stdout
    results = rlframe.load_results(tmp_path / "outputs")
    extended = results.summary.set_index("total_timesteps").loc[420]
    assert extended.seeds == 2 and "extended_from=200" in extended.label
    assert results.curves.query("label == @extended.label").step.tolist() == [144, 288, 432] * 2


@pytest.mark.slow
def test_a_sweep_heeds_restart_and_says_what_a_finished_run_cannot_follow(train, start, tmp_path):
    twin = train(*PPO, *WALK, SHORT)
    assert start("-m", *PPO, *WALK, "restart=true").wait() == 0
    (longer,) = set(twin.parent.glob("seed*")) - {twin}
    assert (status(longer)["state"], status(longer)["twin"]) == ("finished", None)
    again = start("-m", *PPO, *WALK, "callbacks.best_model.mode=min", "callbacks.eval.video=true")
    assert again.wait() == 0 and "1 run finished without callbacks.best_model.mode=min, and" in again.output


@pytest.mark.slow
def test_a_buffer_that_saves_itself_goes_on_from_its_twin(train):
    case = [*SAC, *WALK, "buffer._target_=toy_learners.SavesItself"]
    train(*case, SHORT)
    longer = train(*case)
    assert status(longer)["twin"]
    assert weights(longer / "final") == weights(train(*case, out="alone") / "final")


@pytest.mark.slow
def test_an_evaluated_best_model_does_not_compete_with_training_returns(train):
    case = [*PPO, *WALK, "env.eval_kwargs.length=1"]  # whose returns no training episode can reach
    twin = train(*case, SHORT)
    longer = train(*case, "extend=true", "callbacks.best_model.source=train")
    assert json.loads((longer / "best/best.json").read_text())["source"] == "train"
    assert json.loads((longer / "best.by_eval/best.json").read_text())["step"] <= status(twin)["step"]
