"""Trains presets to the end, and scores each best model on 50 episodes that had no part in choosing it.

.venv/bin/python scripts/benchmarks/check_learning.py env-counts     the same settings at 1 and at 20 envs
.venv/bin/python scripts/benchmarks/check_learning.py engines        engine=fast beside engine=sb3, 5 seeds

The runs go to outputs/learning, so the script can be stopped and repeated, or run twice side by side.
"""

import io
import statistics
import sys
from contextlib import closing, redirect_stdout, suppress

import rlframe
from rlframe.config.schema import EvalSettings
from rlframe.envs.seeding import Stream, first_seed
from rlframe.policy.evaluate import Evaluator
from rlframe.runs.folder import RunFolder
from rlframe.runs.lock import RunHeldError

AT_20_ENVS = [
    "algo=sac env.n=20",
    "algo=td3 env.n=20",
    "algo=ppo env=cartpole env.n=20",
    "algo=dqn env=cartpole env.n=20",
]
AT_1_ENV = ["algo=ppo env=cartpole env.n=1", "algo=dqn env=cartpole env.n=1"]
SHORTER = [f"{task} total_timesteps=40_000" if "ppo" in task else task for task in AT_20_ENVS]
# The overrides of each task, and its number of seeds.
SUITES = {
    "env-counts": {task: 3 for task in AT_20_ENVS if "td3" not in task} | dict.fromkeys(AT_1_ENV, 1),
    "engines": {f"{task} engine={engine}": 5 for task in SHORTER for engine in ("fast", "sb3")},
}


def train(overrides: str, seed: int) -> RunFolder:
    with redirect_stdout(io.StringIO()):
        return RunFolder(rlframe.train(f"{overrides} seed={seed} output_dir=outputs/learning"))


def held_out_return(run: RunFolder) -> float:
    settings, agent = run.read_settings(), rlframe.load(run.path, "best")
    seed = first_seed(settings.seed, Stream.HELD_OUT)
    with closing(Evaluator(settings.env, EvalSettings(episodes=50), seed, workers=0)) as evaluator:
        return evaluator.evaluate(agent.model, agent.vec_normalize).mean_return


def main(suite: str) -> None:
    for overrides, seeds in SUITES[suite].items():
        for seed in range(seeds):
            with suppress(RunHeldError):  # another copy of this script has it
                train(overrides, seed)
    for overrides, seeds in SUITES[suite].items():
        returns = [held_out_return(train(overrides, seed)) for seed in range(seeds)]
        each = " ".join(f"{value:6.0f}" for value in returns)
        print(f"{overrides:<46} {each}   mean {statistics.mean(returns):.0f}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in SUITES:
        sys.exit(__doc__)
    main(sys.argv[1])
