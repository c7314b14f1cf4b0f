"""Sweeps, studies and the user's own scripts on a real, private SLURM cluster."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from comparing import differences, only_run, status
from processes import ENVIRONMENT
from sweeping import HELD, QUICK, states, stored, training, twin, write

import rlframe
from rlframe.runs.folder import RunFolder
from rlframe.runs.queue import QueueEntry

pytestmark = pytest.mark.slurm

SLURM_LOCAL = Path(__file__).parents[2] / "scripts" / "slurm-local"
RLFRAME = [sys.executable, "-m", "rlframe"]
CPUS = 4  # on each of two nodes
# Held, these last far longer than a test. Released, they end in seconds.
LONG = [
    HELD,
    "preset=none",
    "env.kwargs={pause:0.7,free_episodes:8}",
    "total_timesteps=1600",
    "env.n=2",
    "threads=1",
    "algo.policy_kwargs.net_arch=[8]",
    "callbacks.checkpoint.every=499",
    "callbacks.eval.every=701",
    "callbacks.eval.episodes=2",
    "env.normalize=true",
]
EXPERIMENTS = {
    "small_sac": "defaults: [{override /algo: sac}]\nalgo: {batch_size: 8, replay_ratio: 0.07, gamma: 0.9}",
    "small_ppo": "defaults: [{override /algo: ppo}]\nalgo: {batch_size: 16, rollout_size: 8, n_epochs: 1}",
}


class Cluster:
    def __init__(self, folder):
        self._enter = [SLURM_LOCAL, "run", folder]

    def run(self, *command, check=True):
        result = subprocess.run(
            [*self._enter, *command], env=ENVIRONMENT, capture_output=True, text=True, timeout=600
        )
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def start(self, *command):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*self._enter, *command], env=ENVIRONMENT, **options)

    def jobs(self):
        """The state of each job that has not ended."""
        return dict(map(str.split, self.run("squeue", "-h", "-r", "-o", "%i %T").stdout.splitlines()))

    def fact(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self.run("scontrol", "show", "job", job).stdout)[1]

    def status(self):
        listed = json.loads(self.run(*RLFRAME, "status", "--json").stdout)
        return {Path(run["path"]): run for run in listed}

    def preempt(self, cpus, nodes=1):
        """Returns once SLURM has made room for an urgent job, and that job has ended."""
        self.run("salloc", "--partition=high", f"--nodes={nodes}", f"--cpus-per-task={cpus}", "true")


@pytest.fixture(scope="module")
def shared_cluster():
    if os.geteuid() != 0:
        pytest.skip("a private SLURM cluster needs root")
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    if missing := [tool for tool in ("slurmctld", "munged", "ip") if not shutil.which(tool, path=path)]:
        pytest.skip(f"{missing[0]} is missing: apt-get install slurm-wlm munge iproute2")
    if subprocess.run(["unshare", "--net", "--pid", "--mount", "--fork", "true"]).returncode:
        pytest.skip("a private SLURM cluster needs namespaces, which this machine refuses")
    with tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp") as folder:  # short: it holds sockets
        subprocess.run(
            [SLURM_LOCAL, "up", folder], env=os.environ | {"SLURM_LOCAL_CPUS": str(CPUS)}, check=True
        )
        yield Cluster(folder)
        subprocess.run([SLURM_LOCAL, "down", folder], check=True)


@pytest.fixture
def cluster(shared_cluster, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    for name, text in EXPERIMENTS.items():
        (tmp_path / f"conf/experiment/{name}.yaml").write_text(f"# @package _global_\n{text}\n")
    yield shared_cluster
    shared_cluster.run("scancel", "--user=root")
    until(lambda: not shared_cluster.jobs())


def until(condition):
    """Slower than `wait_until`, since each look may start a process."""
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.5)
    return result


@contextmanager
def resuming(outputs, count, training_after):
    """Waits afterwards until that many more resumes have happened, and the runs are training again."""

    def resumes():
        return sum(each["resumes"] for each in stored(outputs).values())

    before = resumes()
    yield
    until(lambda: resumes() >= before + count and len(training(outputs)) == training_after)


def test_a_sweep_survives_every_interruption(cluster, tmp_path):
    outputs, hold = tmp_path / "outputs", tmp_path / "hold"
    settings = [*LONG, "env.workers=2"]
    sweep = [*RLFRAME, "-m", *settings, "experiment=small_sac,small_ppo", "seed=0,1"]
    sweep += ["hydra/launcher=slurm", "hydra.launcher.cpus_per_task=2"]
    hold.touch()

    submitter = cluster.start(*sweep, "hydra.launcher.partition=grace")
    until(lambda: len(training(outputs)) == 4)
    (inside,) = psutil.Process(submitter.pid).children()
    inside.kill()  # the laptop closes
    assert "Submitted 4 runs" in submitter.communicate()[0]
    jobs = sorted(cluster.jobs())
    assert "4 running or queued elsewhere" in cluster.run(*sweep).stdout
    assert sorted(cluster.jobs()) == jobs

    with resuming(outputs, 2, training_after=4):
        # SLURM itself then sends the signal. The array's last task is the one whose id is ambiguous.
        cluster.run("scontrol", "update", f"job={jobs[3]}", "TimeLimit=2")
        cluster.run("scontrol", "requeue", jobs[0])
        until(lambda: cluster.fact(jobs[3], "Restarts") != "0")
        cluster.run("scontrol", "update", f"job={jobs[3]}", "TimeLimit=60")
    with resuming(outputs, 1, training_after=4):
        cluster.preempt(cpus=2)
    logs = "".join(path.read_text() for path in outputs.glob(".sweeps/*/.submitit/*/*.out"))
    assert "is at its time limit: requeueing" in logs and "is preempted: requeueing" in logs

    cluster.run("scancel", *jobs)
    until(lambda: not cluster.jobs())
    assert [cluster.fact(job, "JobState") for job in jobs] == ["CANCELLED"] * 4
    for run, shown in cluster.status().items():
        assert shown["state"] == "interrupted" and (run / "checkpoints" / str(shown["step"])).is_dir()

    with resuming(outputs, 4, training_after=4):
        submitter = cluster.start(*sweep, "hydra.launcher.partition=low")
    with resuming(outputs, 1, training_after=4):
        cluster.preempt(cpus=2)
    hold.unlink()
    output = submitter.communicate()[0]
    assert submitter.returncode == 0 and "4 runs: 4 finished" in output, output

    for experiment in EXPERIMENTS:
        for seed in (0, 1):
            calm = rlframe.train([*settings, f"experiment={experiment}", f"seed={seed}", "output_dir=calm"])
            assert differences(twin(calm, outputs), calm) == []
    assert "4 already finished" in cluster.run(*sweep).stdout
    assert len(list(outputs.glob(".sweeps/*"))) == 2


def test_edits_while_queued_and_before_a_requeue_do_not_reach_a_sweep(cluster, tmp_path):
    def set_bonus(bonus):
        write("bonus.py", f"BONUS = {bonus}")
        write(
            "mine.py",
            f"""
            from sweep_toys import HeldWalk

            class Mine(HeldWalk):
                def step(self, action):
                    observation, reward, *rest = super().step(action)
                    return observation, reward + {bonus} + __import__("bon" + "us").BONUS, *rest
            """,
        )

    outputs, hold = tmp_path / "outputs", tmp_path / "hold"
    settings = [*LONG, "experiment=small_ppo", "env.id=mine.Mine", "env.workers=1"]
    sweep = [*RLFRAME, "-m", *settings, "seed=0,1", "hydra/launcher=slurm", "hydra.sweeper.wait=false"]
    set_bonus(1)
    hold.touch()
    cluster.run(*sweep, "+hydra.launcher.additional_parameters.hold=true")
    jobs = sorted(cluster.jobs())
    assert set(cluster.jobs().values()) == {"PENDING"}

    set_bonus(20)
    cluster.run("scontrol", "release", ",".join(jobs))
    until(lambda: len(training(outputs)) == 2)
    set_bonus(300)
    with resuming(outputs, 1, training_after=2):
        cluster.run("scontrol", "requeue", jobs[0])
    hold.unlink()
    until(lambda: states(outputs) == ["finished"] * 2)

    set_bonus(1)
    for seed in (0, 1):
        calm = rlframe.train([*settings, f"seed={seed}", "output_dir=calm"])
        assert differences(twin(calm, outputs), calm) == []


def in_front_of(command, script):
    """A prefix for a command line, under which `script` runs before each call of one of SLURM's commands."""
    write(f"bin/{command}", f'#!/bin/bash\n{script}\nexec {shutil.which(command)} "$@"\n')
    Path("bin", command).chmod(0o755)
    return ["env", f"PATH={Path('bin').absolute()}:{os.environ['PATH']}"]


def test_a_shared_job_moves_to_the_other_node_with_all_its_cpus(cluster, tmp_path):
    outputs, hold = tmp_path / "outputs", tmp_path / "hold"
    settings = [*LONG, "experiment=small_ppo", "env.id=sweep_toys.PlacedWalk", "env.workers=0"]
    sweep = [*RLFRAME, "-m", *settings, "total_timesteps=16,1600", "hydra/launcher=slurm"]
    sweep += ["hydra.launcher.runs_per_job=2", "hydra.launcher.cpus_per_task=2", "hydra.sweeper.wait=false"]
    sweep += ["hydra.sweeper.preflight=false"]
    time_out_once = (
        '[[ $1 != requeue || -e timed_out ]] || { touch timed_out; echo "timed out" >&2; exit 1; }'
    )
    hold.touch()
    cluster.run(*in_front_of("scontrol", time_out_once), "SBATCH_TIMELIMIT=5", *sweep)
    until(lambda: "finished" in states(outputs) and training(outputs))
    (job,) = cluster.jobs()
    assert cluster.fact(job, "TimeLimit") == "01:00:00"

    node = cluster.fact(job, "BatchHost")
    cluster.run("scontrol", "update", f"node={node}", "state=drain", "reason=test")
    try:
        with resuming(outputs, 1, training_after=1):
            cluster.run("scancel", "--signal=USR2", job)
    finally:
        cluster.run("scontrol", "update", f"node={node}", "state=resume")
    hold.unlink()
    until(lambda: not cluster.jobs())

    assert cluster.fact(job, "JobState") == "COMPLETED" and Path("timed_out").exists()
    cpus = str(min(2, len(os.sched_getaffinity(0))))
    assert {path.stem: path.read_text() for path in Path().glob("*.cpus")} == {"n1": cpus, "n2": cpus}
    calm = rlframe.train([*settings, "output_dir=calm"])
    assert differences(twin(calm, outputs), calm) == [] and status(twin(calm, outputs))["exact"]


def test_a_sweep_beyond_the_sites_limits_completes(cluster, tmp_path):
    # Submit limits need SLURM's accounting, so this one is imitated: 4 jobs, which is also the largest array.
    limit = """size=$(sed -n 's/.*--array=0-\\([0-9]*\\).*/\\1/p' "$1")
        (( $(squeue -hr | wc -l) + size < 4 )) || { echo AssocMaxSubmitJobLimit >&2; exit 1; }"""
    sweep = [*RLFRAME, "-m", *QUICK, HELD, "seed=range(5)", "hydra/launcher=slurm"]
    sweep += ["hydra.launcher.array_parallelism=2", "hydra.sweeper.preflight=false"]
    output = cluster.run(*in_front_of("sbatch", limit), *sweep).stdout
    assert "SLURM has 4 of 5 jobs" in output and "5 runs: 5 finished" in output

    arrays = re.search(r"scancel (.*)", output)[1].replace(" ", ",")
    listed = cluster.run("squeue", "-hr", "--states=all", "--format=%S %e", f"--jobs={arrays}").stdout
    spans = [line.split() for line in listed.splitlines()]
    assert len(spans) == 5 and max(sum(a <= start < b for a, b in spans) for start, _ in spans) == 2


def test_queued_jobs_keep_their_settings_and_failures_show(cluster, tmp_path):
    outputs, experiment = tmp_path / "outputs", tmp_path / "conf/experiment/small_sac.yaml"
    sweep = [*RLFRAME, "-m", "experiment=small_sac", "total_timesteps=300", "env.id=toys.FaultyWalk"]
    sweep += ["env.kwargs.after=150", "env.kwargs.fault=none,raise", "hydra/launcher=submitit_slurm"]
    refused = cluster.run(*sweep, "hydra.launcher.partition=nowhere", check=False)
    assert refused.returncode == 2 and "Invalid partition" in refused.stderr
    assert "Traceback" not in refused.stderr and states(outputs) == ["interrupted"] * 2

    cluster.run(*sweep, "+hydra.launcher.additional_parameters.hold=true", "hydra.sweeper.wait=false")
    assert [run["state"] for run in cluster.status().values()] == ["queued"] * 2
    assert "2 running or queued elsewhere" in cluster.run(*RLFRAME, "resume", "outputs").stdout
    experiment.write_text("not: [even YAML")
    jobs = sorted(cluster.jobs())
    cluster.run("scontrol", "release", ",".join(jobs))
    until(lambda: not cluster.jobs())

    assert states(outputs) == ["failed", "finished"]
    assert all("gamma: 0.9\n" in (run / "config.yaml").read_text() for run in stored(outputs))
    assert [cluster.fact(job, "JobState") for job in jobs] == ["COMPLETED", "FAILED"]
    own_log = re.findall(r"log: (.*)", cluster.run(*RLFRAME, "status").stdout)[0]
    assert "a bug in the user's env" in Path(own_log).read_text()

    # A job that dies before Python starts, on a cluster where sacct cannot tell the submitter.
    broken = "hydra.launcher.setup=['echo no such module','exit 7']"
    result = cluster.run(*RLFRAME, "resume", "outputs", "hydra/launcher=slurm", broken, check=False)
    assert result.returncode == 1 and "ended as FAILED" in result.stdout
    assert "no such module" in Path(re.findall(r"log: (.*)", result.stdout)[-1]).read_text()


def test_the_users_own_script_is_requeued(cluster, tmp_path):
    outputs, hold, settings = tmp_path / "outputs", tmp_path / "hold", [*LONG, "experiment=small_ppo"]
    script = tmp_path / "train.sh"
    script.write_text(
        "#!/bin/bash\n#SBATCH --requeue\n#SBATCH --signal=USR2@120\n#SBATCH --open-mode=append\n"
        f"srun {shlex.join([*RLFRAME, *settings, 'restart=true'])}\n"
    )
    hold.touch()
    job = cluster.run("sbatch", "--parsable", "--partition=grace", "--time=60", script).stdout.strip()
    until(lambda: training(outputs))
    folder = RunFolder(only_run(outputs))
    folder.lock_file.unlink()  # as on a file system whose locks other nodes cannot see
    assert [(run["state"], run["slurm_job"]) for run in cluster.status().values()] == [("running", job)]

    with resuming(outputs, 1, training_after=1):
        cluster.run("scancel", "--signal=USR2", job)
        until(lambda: cluster.fact(job, "Restarts") != "0")
        assert QueueEntry.read(folder) == QueueEntry(slurm_job=job, cluster="local")
    with resuming(outputs, 1, training_after=1):
        cluster.preempt(cpus=CPUS, nodes=2)
    hold.unlink()
    until(lambda: not cluster.jobs())

    assert (cluster.fact(job, "JobState"), status(only_run(outputs))["resumes"]) == ("COMPLETED", 2)
    assert differences(only_run(outputs), rlframe.train([*settings, "output_dir=calm"])) == []


def test_a_study_takes_over_the_jobs_of_a_killed_submitter(cluster, tmp_path):
    study = [*RLFRAME, "-m", *QUICK, HELD, "algo.gamma=interval(0.8,0.99)", "hydra/launcher=slurm"]
    study += ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=2"]
    submitter = cluster.start(*study)
    next(line for line in submitter.stdout if line.startswith("Submitted"))
    (inside,) = psutil.Process(submitter.pid).children()
    inside.kill()
    submitter.communicate()

    output = cluster.run(*study).stdout
    assert "3 trials: 3 complete" in output and re.findall(r"Submitted (\d)", output) == ["1"]
    assert states(tmp_path / "outputs") == ["finished"] * 3


def test_another_sweeper_gets_the_results_and_failures_of_slurm_jobs(cluster, tmp_path):
    sweep = [*RLFRAME, "-m", *QUICK, "env.id=toys.FaultyWalk", "env.kwargs.after=50", "hydra/launcher=slurm"]
    sweep += ["env.kwargs.fault=raise,none,die", "hydra/sweeper=basic", "hydra.sweeper.max_batch_size=3"]
    result = cluster.run(*sweep, "hydra.launcher.runs_per_job=2", check=False)
    assert result.returncode == 1 and re.search(r"Error: Job \d+_0 failed: a bug", result.stderr), (
        result.stderr
    )
    assert states(tmp_path / "outputs") == ["failed", "finished", "running"]  # the last one died
