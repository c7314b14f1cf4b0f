"""`buffer.prioritized`: the batches, each algorithm's weighted loss, users' classes, and checkpoints."""

import numpy as np
import pytest
import torch as th
from cases import DISCRETE, DQN, INTERRUPTIBLE, RAINBOW, SAC, WALK
from comparing import differences
from small_models import CHOICES, MIXED, accelerate, assert_same, build, learn, leaves, outcome

import rlframe
from rlframe import algos
from rlframe.algos.replay import as_tensors, batch_at, uniform_cells
from rlframe.buffers.priorities import Priorities
from rlframe.buffers.storage import read_index
from rlframe.errors import RlframeError
from rlframe.runs.folder import RunFolder

ALGORITHMS = [algos.DQN, algos.SAC, algos.QRDQN, algos.TD3, algos.TQC, algos.CrossQ]
ON, BRIEF = "buffer.prioritized=true", ["total_timesteps=90"]
LEAN = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}


def prioritized(algo, **options):
    model = build(algo, cls=algo, **options)
    model._priorities = Priorities(model.replay_buffer, 0.6, 0.4, 1.0)
    return model


def saved_priorities(run):
    folder = RunFolder(run)
    return np.load(folder.checkpoint(folder.checkpoint_steps()[-1]) / "buffer.npz")["priorities"]


@pytest.mark.parametrize(
    "options",
    [{}, {"n_steps": 3, "normalize": True}, {"n_steps": 4, "n_envs": 1}, {"observations": MIXED}, LEAN],
)
def test_chosen_transitions_are_read_as_sb3_reads_them(options):
    model = build(algos.DQN, **{"buffer_size": 42, "learning_starts": 999, "n_envs": 3} | options)
    buffer, normalizer = learn(model, 60).replay_buffer, model.get_vec_normalize_env()
    np.random.seed(0)
    expected = buffer.sample(400, normalizer)
    np.random.seed(0)
    found = as_tensors(batch_at(buffer, uniform_cells(buffer, 400), normalizer), "cpu")
    assert_same(leaves(dict(zip(expected._fields, found, strict=False))), leaves(expected._asdict()), 0)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_weight_counts_like_copies_of_a_transition_and_leaves_its_priority_alone(algo, monkeypatch):
    """The reference is the unweighted loss, which other tests hold to SB3's."""
    options = {"target_policy_noise": 0.0} if algo is algos.TD3 else {}
    model = learn(prioritized(algo, learning_starts=999, **options))
    monkeypatch.setattr(th.distributions.Normal, "rsample", lambda self: self.loc)
    loss = model.loss if model.action_space == CHOICES else model.critic_loss
    cells, counts = np.array([3, 8, 9, 20]), np.array([1, 4, 2, 1])

    def loss_at(cells, weights=None):
        return loss(as_tensors(batch_at(model.replay_buffer, cells, None, weights), "cpu")).item()

    model._begin_training()
    model.policy.set_training_mode(False)
    weighted, errors = loss_at(cells, np.float32(counts / 2)[:, None]), model._take_errors(4)
    assert weighted == pytest.approx(loss_at(cells.repeat(counts)), rel=1e-5)
    for cell, error in zip(cells, errors, strict=True):
        loss_at(cell[None], np.float32([[1]]))
        assert model._take_errors(1) == pytest.approx(error, rel=1e-4)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_both_engines_learn_the_same_weights_and_priorities(algo):
    outcomes = []
    for is_fast in (False, True):
        model = prioritized(algo, n_steps=2)
        if is_fast:
            assert accelerate(model).describe() == (["updates", "actions"], [])
        outcomes.append(outcome(learn(model, 30)) | {"priorities": model._priorities._tree.leaves})
    assert len(np.unique(outcomes[0]["priorities"])) > 10
    assert_same(outcomes[1], outcomes[0], 2e-3 if algo is algos.CrossQ else 2e-4)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["AddsATerm", "OwnRows"])
def test_a_users_loss_sets_priorities(name, train):
    run = train(*DQN, *DISCRETE, ON, *BRIEF, f"algo._target_=q_toys.{name}")
    assert len(np.unique(saved_priorities(run))) > 10


@pytest.mark.parametrize(
    ("override", "says"),
    [
        ("algo._target_=q_toys.OwnMean", r"OwnMean gives none. Return self.weighted_mean"),
        ("algo._target_=q_toys.AveragesFirst", "needs a row for each"),
        ("algo._target_=q_toys.OwnTrain", "OwnTrain.train draws its own batches"),
        ("buffer.her=true", "cannot be combined with buffer.her"),
        ("buffer._target_=toy_learners.FadingBuffer", "cannot be combined with buffer._target_"),
    ],
)
def test_what_would_ignore_the_priorities_is_refused(override, says):
    with pytest.raises(RlframeError, match=says):
        rlframe.train(["callbacks=[checkpoint]", *DQN, *DISCRETE, ON, *BRIEF, "engine=sb3", override])


@pytest.mark.slow
def test_a_resume_is_exact_and_checkpoints_share_their_rows(train, interrupt):
    overrides = [*RAINBOW, *DISCRETE, INTERRUPTIBLE, "total_timesteps=300", "callbacks.checkpoint.keep=all"]
    interrupt(230, *overrides)
    run, undisturbed = train(*overrides), train(*overrides, out="undisturbed")
    assert not differences(run, undisturbed)
    assert np.array_equal(saved_priorities(run), saved_priorities(undisturbed))
    folder = RunFolder(undisturbed)
    first, second = (read_index(folder.checkpoint(step)) for step in folder.checkpoint_steps()[:2])
    assert set(first.segments) < set(second.segments)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [["env.n=2"], ["buffer.alpha=0.7"]])
def test_a_run_continues_under_other_settings(changes, train):
    first = train(*SAC, *WALK, ON, "total_timesteps=240")
    run = train(*SAC, *WALK, ON, "total_timesteps=300", f"continue_from={first}", *changes)
    assert saved_priorities(run).all()
