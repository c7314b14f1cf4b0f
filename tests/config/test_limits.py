"""Input that would take for ever, or all the memory, to build."""

import resource
from pathlib import Path

import pytest
from processes import cli
from sweeping import write

from rlframe.cli import app
from rlframe.config.compose import compose_job
from rlframe.config.hydra_internals import create_hydra
from rlframe.config.limits import MAX_DEPTH
from rlframe.errors import UsageError
from rlframe.runs.folder import RunFolder
from rlframe.runs.survey import read_flat_settings


def doubling(line):
    """Forty keys, each of which holds the one before it twice."""
    return "k0: &k0 {x: 1}\n" + "".join(
        f"k{n + 1}: &k{n + 1} {line.replace('#', f'k{n}')}\n" for n in range(40)
    )


FILES = {
    "aliases": (doubling("[*#, *#]"), "over 100,000 values"),
    "merges": (doubling("{<<: [*#, *#]}"), "over 100,000 values"),
    "references": (doubling("'${#}${#}'") + "name: ${k40}", "over 100,000 values"),
    "lists of references": (doubling("['${#}', '${#}']") + "name: ${k40}", "over 100,000 values"),
    "brackets": ("name: " + "[" * 500_000, "over 32 levels"),
    "an alias in itself": ("name: &a [*a]", "holds itself"),
    "sheer size": ("name: " + "x" * 5_000_000, "4,000,000 characters"),
}
SWEEPS = [
    ["seed=range(1000000000)"],
    ["seed=range(1000)", "env.n=range(1,1001)", "algo.batch_size=range(1,1001)"],
    ["algo.gamma=shuffle(range(0,1,1e-9))"],
    ["+hydra.sweeper.params.seed='range(1000000000)'"],
    ["seed=range(1000000000)", "hydra/sweeper=basic", "hydra.sweeper.max_batch_size=2"],
    ["seed=range(1000000000)", "hydra/sweeper=optuna"],
]
each_file = pytest.mark.parametrize(("text", "says"), FILES.values(), ids=FILES)


def refused_at_once(*arguments):
    """The message of a new process with 1 GB of address space. Expanding the input would take it minutes."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    result = cli(
        *arguments,
        cwd=".",
        env={"OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9)),
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    assert result.returncode == 2 and not Path("outputs").exists(), result.stderr
    assert seconds < 10
    return result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("sweep", SWEEPS, ids=" ".join)
def test_a_huge_sweep_is_refused_at_once(sweep):
    assert "over 100,000 jobs" in refused_at_once("-m", *sweep)


@pytest.mark.slow
@each_file
def test_a_runaway_file_is_refused_at_once(text, says):
    write("conf/experiment/huge.yaml", text)
    assert says in refused_at_once("experiment=huge")


@pytest.mark.parametrize(("values", "says"), [("range(100001)", "100,000 jobs"), ("range(0,1,0)", "step")])
def test_a_sweep_is_counted_before_it_is_listed(values, says):
    with pytest.raises(UsageError, match=says):
        app.launch(create_hydra(), "config", [f"seed={values}"], multirun=True)


def test_presets_and_stored_configs_have_the_same_limits(tmp_path):
    text, says = FILES["aliases"]
    write("conf/presets/sac.yaml", text)
    with pytest.raises(UsageError, match=says):
        compose_job([])
    write("config.yaml", text)
    with pytest.raises(UsageError, match=says):
        RunFolder(tmp_path).read_settings()
    assert read_flat_settings(RunFolder(tmp_path)) is None


def test_a_file_at_the_greatest_depth_composes():
    lists = MAX_DEPTH - 3
    write("conf/experiment/deep.yaml", f"env: {{kwargs: {{a: &a {'[' * lists}{']' * lists}, b: *a}}}}")
    assert str(compose_job(["experiment=deep"]).settings.env.kwargs["b"]).count("[") == lists


def test_a_defaults_list_that_leads_back_to_itself_is_refused():
    write("conf/experiment/loop.yaml", "defaults: [loop]")
    with pytest.raises(UsageError, match="leads back"):
        compose_job(["experiment=loop"])
