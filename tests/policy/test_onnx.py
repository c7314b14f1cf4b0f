"""`export --out policy.onnx`, played in real episodes beside `rlframe.load`."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from cases import ALGORITHMS, DQN, ENVS, FILM, NORMALIZED, PPO, SAC, STACKED, WALK

import rlframe
from rlframe.cli import export
from rlframe.errors import RunError, UsageError

QUICK = ["total_timesteps=100", "threads=1"]
CASES = {
    "ppo": ALGORITHMS["ppo"],
    "dict": ENVS["dict"],
    "dice": [*PPO, "env.id=toys.Dice", NORMALIZED],
    **{name: ALGORITHMS[name] for name in ("recurrent_ppo", "maskable_ppo", "sac-sde", "ppo-sde", "td3")},
    **{name: ALGORITHMS[name] for name in ("qrdqn", "tqc", "crossq", "trpo", "ars", "sac-her")},
    **{name: ALGORITHMS[name] for name in ("flashsac", "droq")},
    **{name: ALGORITHMS[name] for name in ("rainbow", "rainbow-masked")},
    "dqn-masked": [*DQN, "env.id=toys.MaskedWalk"],
    "film": [*DQN, *FILM, "env.kwargs.shape=[36,36,3]", "algo.policy=auto", STACKED],
    "pictures": ENVS["pictures"],
    "doubles": [*SAC, "env.id=Hopper-v5", NORMALIZED],
    "integers": [*PPO, "env.id=Taxi-v4"],
}


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("case", CASES)
def test_the_file_plays_as_the_agent_does(case, train):
    run = train(*CASES[case], *QUICK)
    export.main([str(run), "--out", "policy.onnx"])
    session, agent = onnxruntime.InferenceSession("policy.onnx"), rlframe.load(run)
    env, types = agent.make_env(), {"tensor(uint8)": np.uint8, "tensor(float)": np.float32}
    states = [each.name.removeprefix("next_") for each in session.get_outputs()[1:]]
    for episode in range(2):
        observation, _ = env.reset(seed=episode)
        agent.reset()
        inputs = {
            e.name: np.zeros([1, *e.shape[1:]], types[e.type])
            for e in session.get_inputs()
            if e.name in states
        }
        for _ in range(5):
            masks = {"action_masks": np.array(env.unwrapped.action_masks())} if "mask" in case else {}
            parts = observation if isinstance(observation, dict) else {"observation": observation}
            inputs |= {name: np.array([part]) for name, part in (parts | masks).items()}
            actions, *following = session.run(None, inputs)
            inputs |= zip(states, following, strict=True)
            assert actions[0] == pytest.approx(agent.predict(observation, **masks)[0], abs=1e-4)
            assert actions[0] in env.action_space
            observation, *_ = env.step(actions[0])


@pytest.mark.parametrize(
    ("override", "error", "says"),
    [
        ("env.vec_wrappers=[toy_learners.Doubling]", UsageError, "env.vec_wrappers change"),
        ("env.vec_wrappers=[toy_learners.Flipping]", RunError, "that change actions"),
        ("algo.policy_kwargs.features_extractor_class=toy_learners.Branching", RunError, "other actions"),
    ],
)
def test_a_file_that_would_act_otherwise_is_not_written(override, error, says, train):
    with pytest.raises(error, match=says):
        export.main([str(train(*PPO, *WALK, *QUICK, override)), "--out", "policy.onnx"])
    assert not Path("policy.onnx").exists()
