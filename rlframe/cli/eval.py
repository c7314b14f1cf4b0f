"""`eval`: score, watch or film a saved policy."""

import argparse
import json
import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import env_override
from hydra.errors import HydraException

from rlframe.cli.arguments import count, user_path
from rlframe.errors import RlframeError, RunError, UsageError
from rlframe.results.video import FORMATS, check_renders, filming, prepare_rendering
from rlframe.runs.folder import RunFolder, find_runs
from rlframe.runs.store import writing_output
from rlframe.text import format_return, plural
from rlframe.training.run import import_from_working_directory

log = logging.getLogger(__name__)

_count = partial(count, most=100_000)


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    runs = find_runs(options.run)
    if not runs:
        raise UsageError(f"There is no run in {options.run}. `python -m rlframe status` lists the runs.")
    import_from_working_directory()
    if options.video or options.watch:
        if len(runs) > 1:
            raise UsageError(f"{options.run} holds {len(runs)} runs, and one can be shown. Name its folder.")
        options.env_kwargs["render_mode"] = prepare_rendering(to_file=bool(options.video))

    results = []
    for run in runs:
        try:
            # Envs and pygame print, and stdout may be JSON.
            with redirect_stdout(sys.stderr), env_override(run.read_env_set()):
                results.append(_evaluate(run, options))
        except RlframeError as error:
            if len(runs) == 1:
                raise
            log.warning(f"Skipped {run}: {error}")
            continue
        if not options.json:
            print(_describe(run, results[-1]), flush=True)
    if options.json:
        is_one_run = runs[0].path == RunFolder(options.run).path
        print(json.dumps(results[0] if is_one_run else results))
    if skipped := len(runs) - len(results):
        raise RunError(f"{skipped:,} of {plural(len(runs), 'run')} could not be scored.")


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m rlframe eval",
        description="Scores a saved policy on start states that neither training nor model selection used.",
    )
    add = parser.add_argument
    add("run", metavar="RUN", help="a run folder, one of its models, or a folder of runs")
    add("--model", help="best (default), final, a checkpoint's step, or all: the best of them, scored anew")
    add("--promote", action="store_true", help="with --model all, make the winner the run's best/")
    add("--episodes", type=_count, metavar="N", help="default: 100, or 1 with --video or --watch")
    actions = parser.add_mutually_exclusive_group().add_argument
    actions("--stochastic", action="store_true", help="sample actions (default: as the run's evaluation did)")
    actions("--deterministic", action="store_true", help="take the likeliest action")
    add("--seed", type=int, default=0, help="picks another set of fresh start states")
    add("--env-kwarg", action="append", default=[], metavar="KEY=VALUE", help="for the env; may be repeated")
    add("--envs", type=_count, metavar="N", help="the most envs at once")
    add("--device", default="cpu")
    add("--json", action="store_true", help="print JSON")
    add(
        "--save", action="store_true", help="keep the result in the run folder, for `report --score held-out`"
    )
    showing = parser.add_mutually_exclusive_group()
    showing.add_argument(
        "--video", type=user_path, metavar="FILE", help="an .mp4 or a .gif; needs no display"
    )
    showing.add_argument("--watch", action="store_true", help="in a window")
    options = parser.parse_args(arguments)

    _take_model_from_path(options, parser)
    if options.promote and options.model != "all":
        parser.error("--promote needs --model all")
    if options.video and options.video.suffix.lower() not in FORMATS:
        parser.error(f"--video takes a name that ends in {' or '.join(FORMATS)}")
    if (options.video or options.watch) and (options.model == "all" or (options.envs or 1) > 1):
        parser.error("--video and --watch show one model in one env")
    if options.seed < 0:
        parser.error("--seed cannot be negative")
    options.env_kwargs = dict(map(_env_kwarg, options.env_kwarg))
    return options


def _take_model_from_path(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """RUN/best, RUN/checkpoints/500 and the model.zip in either."""
    path = user_path(options.run).absolute()
    path = path.parent if path.name == "model.zip" else path
    run = path.parent.parent if path.name.isdecimal() else path.parent
    if not ((path / "model.zip").is_file() and RunFolder(run).config_file.is_file()):
        return
    if options.model:
        parser.error(f"{options.run} names a model already. Leave out --model, or name the run's folder.")
    options.run, options.model = str(run), path.name


def _env_kwarg(text: str) -> tuple[str, Any]:
    """Values read as they do in training's overrides."""
    try:
        override = OverridesParser.create().parse_override(text)
        if not override.is_sweep_override():
            return override.key_or_group, override.value()
    except HydraException:
        pass
    raise UsageError(f"--env-kwarg {text}: write it as KEY=VALUE, as in g=9.81 or 'sizes=[1,2]'.")


def _evaluate(run: RunFolder, options: argparse.Namespace) -> dict[str, Any]:
    from rlframe.algos.devices import check_device
    from rlframe.policy.files import find_policy
    from rlframe.results.groups import HELD_OUT
    from rlframe.results.held_out import EvalOptions, choose_policy, score_held_out

    check_device(options.device)
    showing = options.video or options.watch
    if showing:
        check_renders(run.read_settings().env)
    episodes, max_envs = options.episodes or (1 if showing else 100), 1 if showing else options.envs
    deterministic = options.deterministic if options.deterministic or options.stochastic else None
    how = EvalOptions(episodes, deterministic, options.seed, options.env_kwargs, max_envs, options.device)
    extras: dict[str, Any] = {}
    if options.model == "all":
        policy, extras["candidates"] = choose_policy(run, how, options.promote)
    else:
        policy = find_policy(run, options.model)
    with ExitStack() as stack:
        hooks = []
        if options.video:
            extras["video"] = str(options.video)
            hooks.append(stack.enter_context(filming(options.video, run.read_settings().env.atari)))
        result = score_held_out(run, policy, how, *hooks) | extras
    if options.save:
        with writing_output(run.path / HELD_OUT) as temporary:
            temporary.write_text(json.dumps(result, indent=2) + "\n")
    return result


def _describe(run: RunFolder, result: dict[str, Any]) -> str:
    mean = result["mean_return"]
    number = partial(format_return, like=mean)
    interval = (
        " (95% interval {} to {})".format(*map(number, result["interval"])) if result["interval"] else ""
    )
    actions = "deterministic" if result["deterministic"] else "stochastic"
    rows = [(f"step {each['step']:,}", _candidate(each, number)) for each in result.get("candidates", [])]
    rows += [
        ("model", f"{result['model']}, from step {result['step']:,}"),
        (
            "episodes",
            f"{result['episodes']:,} fresh, {actions}, {result['mean_length']:,.0f} steps on average",
        ),
        ("return", f"{number(mean)}{interval}, s.d. {number(result['std_return'])}"),
    ]
    if result["success_rate"] is not None:
        rows.append(("success", f"{result['success_rate']:.0%}"))
    rows += [(name, _format_metric(value)) for name, value in result["metrics"].items()]
    if "video" in result:
        rows.append(("video", result["video"]))
    if not run.final.is_dir():
        rows.append(("note", "this run has not finished"))
    width = max(len(name) for name, _ in rows)
    return "\n".join([str(run), *(f"  {name:<{width}}  {text}" for name, text in rows)])


def _candidate(record: dict[str, Any], number: Callable[[float], str]) -> str:
    metrics = (f"{name} {_format_metric(value)}" for name, value in record.get("metrics", {}).items())
    return "  ".join([number(record["mean_return"]), *metrics])


def _format_metric(value: float | None) -> str:
    return "no value" if value is None else format_return(value)
