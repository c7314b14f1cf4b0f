"""`export`: a run's policy as ONNX, or its replay buffer as an .npz, a Minari dataset or an SB3 .pkl."""

import argparse
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from hydra.core.utils import env_override

from rlframe.buffers.frames import FrameArray, chunks
from rlframe.cli.terminal import count
from rlframe.config.sources import MINARI_PREFIX, Source, minari_folder, pin_run
from rlframe.config.targets import import_from_working_directory, require_extra
from rlframe.datasets.dataset import Dataset
from rlframe.datasets.sb3 import write_sb3_pickle
from rlframe.datasets.third_party import require_minari, write_minari
from rlframe.datasets.transitions import write_npz
from rlframe.envs.factory import make_recipe
from rlframe.envs.spaces import OBSERVATIONS, column_name, env_action_space, parts_of
from rlframe.errors import UsageError, about
from rlframe.runs.folder import RunFolder, find_runs, run_and_model
from rlframe.runs.identity import run_id
from rlframe.runs.inputs.recording import fall_back_on_stored_code
from rlframe.runs.store import writing_output
from rlframe.text import printable
from rlframe.warmstart.source_run import SourceRun

_FORMAT_OF_SUFFIX = {".onnx": "onnx", ".npz": "npz", ".pkl": "pkl", "": "minari"}


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    out, kind = _destination(options)
    import_from_working_directory()  # a buffer that was saved whole may refer to the user's modules
    if kind == "onnx":
        _export_policy(options, out)
    else:
        _export_buffer(options, out, kind)


def _export_policy(options: argparse.Namespace, out: Path) -> None:
    from rlframe.policy.agent import Agent
    from rlframe.policy.files import find_policy
    from rlframe.policy.onnx import action_names, export_policy

    run, named = run_and_model(options.run)
    if named and options.model:
        raise UsageError(f"{options.run} names a model already. Leave out --model, or name the run's folder.")
    run = _only_run_in(run)
    settings, policy = run.read_settings(), find_policy(run, named or options.model)
    metadata = {
        "run": run_id(settings),
        "step": str(policy.step),
        "algo": settings.algo.name,
        "env": settings.env.id,
    }
    fall_back_on_stored_code(run)
    with env_override(run.read_env_set()):
        agent = Agent(policy, settings, "cpu", run)
        content, inputs, checked = export_policy(agent, metadata)
    with writing_output(out) as temporary:
        temporary.write_bytes(content)
    print(f"Wrote the policy of step {policy.step:,} to {out}, and checked {checked} actions in onnxruntime.")
    for name, spec in inputs.items():
        state = f": zeros at an episode's start, and then the output next_{name}" if spec.is_state else ""
        shape = ", ".join(map(str, ["batch", *spec.shape]))
        print(f"  input   {printable(name)} {spec.dtype}[{shape}]{state}")
    for name in action_names(agent):
        print(f"  output  {printable(name)}")
    if settings.env.wrappers or settings.env.atari:
        wrappers = "env.wrappers" if settings.env.wrappers else "Atari's preprocessing"
        print(f"Note: the file takes observations, and gives actions, as the env has them after {wrappers}.")
    if any(wrapper["_target_"].endswith(".NormalizeObservation") for wrapper in settings.env.wrappers):
        print(
            "Note: a wrapper's running statistics are not saved, and not in the file. Use env.normalize=true."
        )
    if settings.callbacks.eval and not settings.callbacks.eval.deterministic:
        print("Note: the file takes the likeliest action, while this run's evaluations sampled theirs.")


def _only_run_in(folder: RunFolder) -> RunFolder:
    inside = find_runs(folder.path) if folder.path.is_dir() and not folder.config_file.exists() else []
    if len(inside) > 1:
        raise UsageError(f"{folder} holds {len(inside):,} runs. Name one, such as {inside[0]}")
    return inside[0] if inside else folder


def _export_buffer(options: argparse.Namespace, out: Path, kind: str) -> None:
    run, dataset = _read_buffer(options)
    if dataset.ends_are_ambiguous:
        with env_override(run.folder.read_env_set()):  # the buffer did not record time limits, so ask the env
            dataset.infer_truncations(make_recipe(run.settings.env).max_episode_steps)
    with writing_output(out) as temporary:
        if kind == "pkl":
            _write_pickle(temporary, dataset, run, options)
        elif kind == "npz":
            _shape_as_spaces(dataset, run)
            write_npz(temporary, dataset.in_env_units())
        else:
            name = options.out.removeprefix(MINARI_PREFIX) if _is_minari_id(options.out) else out.name
            _write_minari(temporary, dataset, run, name)
    amount = f"{len(dataset):,} transitions in {dataset.breaks.sum():,} episodes"
    print(f"Wrote {amount} (step {run.step:,}) to {out}")
    for note in dataset.notes:
        print(f"Note: {note}")


def _read_buffer(options: argparse.Namespace) -> tuple[SourceRun, Dataset]:
    """Reads the buffer of the newest checkpoint, and tries again if a live run deletes that meanwhile."""
    named = _only_run_in(RunFolder(options.run)).path
    source = Source(**pin_run(named, "export"))
    while True:
        try:
            with about(options.run):
                run = SourceRun(source, may_be_live=True)
                size = options.size and options.size - options.size % _env_count(options, run)
                return run, run.read_buffer(size)
        except UsageError:
            tried, source = source, Source(**pin_run(named, "export"))
            if source == tried or RunFolder(source.path).checkpoint(tried.step or 0).is_dir():
                raise


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m rlframe export", description="Write a run's policy or its replay buffer to a file."
    )
    parser.add_argument("run", metavar="RUN", help="a run's folder, or one of its checkpoints/<step>")
    parser.add_argument(
        "--out",
        required=True,
        metavar="FILE",
        help="NAME.onnx for the policy. For the buffer NAME.npz, NAME.pkl, or a new folder or minari:ID",
    )
    parser.add_argument("--format", choices=_FORMAT_OF_SUFFIX.values(), help="by default it follows --out")
    parser.add_argument("--model", help="for an .onnx: best (default), final or a step")
    parser.add_argument("--n-envs", type=count, help="for a .pkl: the envs of the model that will load it")
    parser.add_argument("--size", type=count, help="keep only the newest so many; also a .pkl's capacity")
    parser.add_argument("--force", action="store_true", help="replace an existing file")
    return parser


def _is_minari_id(out: str) -> bool:
    return out.startswith(MINARI_PREFIX)


def _destination(options: argparse.Namespace) -> tuple[Path, str]:
    """Returns the path and the format to write, and refuses options that do not suit the format."""
    out = minari_folder(options.out) if _is_minari_id(options.out) else Path(options.out).expanduser()
    kind = options.format or (
        "minari" if _is_minari_id(options.out) else _FORMAT_OF_SUFFIX.get(out.suffix.lower())
    )
    if kind is None:
        raise UsageError(
            f"--out {out}: end it in .onnx, .npz or .pkl, name a folder for Minari, or add --format."
        )
    if options.n_envs and kind != "pkl":
        raise UsageError("--n-envs applies only to a .pkl: the other formats do not depend on the env count.")
    if (options.size and kind == "onnx") or (options.model and kind != "onnx"):
        raise UsageError("--model applies only to a policy, in an .onnx, and --size only to a buffer.")
    if kind == "onnx":
        require_extra("onnx", ["onnx", "onnxruntime"], "Exporting a policy")
    if out.is_dir() and (kind != "minari" or any(out.iterdir())):
        raise UsageError(f"--out {out} is a folder that exists already. Choose another name, or delete it.")
    if os.path.lexists(out) and not out.is_dir() and not options.force:
        raise UsageError(f"--out {out} exists already. Choose another name, or add --force.")
    if kind == "minari":
        require_minari()
    options.format = kind
    return out, kind


def _env_count(options: argparse.Namespace, run: SourceRun) -> int:
    """The number of envs that the exported buffer is laid out for."""
    envs = (options.n_envs or run.settings.env.n) if options.format == "pkl" else 1
    if options.size and options.size < envs:
        raise UsageError(f"--size {options.size} is less than one transition for each of {envs} envs.")
    return envs


def _write_pickle(path: Path, dataset: Dataset, run: SourceRun, options: argparse.Namespace) -> None:
    envs = _env_count(options, run)
    rows = (
        options.size // envs if options.size else math.ceil(run.buffer_rows()[1] * run.settings.env.n / envs)
    )
    with about(f"A .pkl with room for {rows * envs:,} transitions (--size)"):
        packing = write_sb3_pickle(path, dataset, run.settings, run.spaces(), envs, rows)
    dataset.notes.append(
        f"it has room for {rows * envs:,}, and suits a model with n_envs={envs} (--size, --n-envs)."
    )
    if packing.cuts or packing.repeats:
        dataset.notes.append(
            f"to give all envs the same number of rows, episodes are cut in {packing.cuts:,} places "
            f"and {packing.repeats:,} transitions are repeated."
        )


def _write_minari(path: Path, dataset: Dataset, run: SourceRun, name: str) -> None:
    env = run.settings.env
    # Minari's `recover_environment` needs a spec, which suits only an env that is used as registered.
    is_plain = not (env.kwargs or env.wrappers or env.vec_wrappers or env.atari or env.frame_stack > 1)
    spec = gym.registry.get(env.id) if is_plain else None
    metadata = {
        "algorithm_name": run.settings.algo.name,
        "description": f"The buffer of rlframe run {run_id(run.settings)}@{run.step} in {env.id}.",
    }
    write_minari(path, name, dataset, _shape_as_spaces(dataset, run), spec, metadata)


def _shape_as_spaces(dataset: Dataset, run: SourceRun) -> tuple[spaces.Space, spaces.Space]:
    """Gives the columns the shapes, types and offsets of the env's spaces, and returns those spaces."""
    observations, actions = run.spaces()
    parts: dict[Any, Any] = parts_of(observations)
    raw, actions = parts_of(run.raw_spaces()[0]), env_action_space(actions)
    for key, space in parts.items():
        # VecNormalize declares an image as clipped floats, and the buffer holds its bytes in that type.
        is_image = key in raw and raw[key].dtype == np.uint8 and space.dtype == np.float32
        if is_image and run.settings.env.normalize:
            parts[key] = spaces.Box(0, 255, space.shape, np.uint8)
        for name in (column_name(field, key) for field in OBSERVATIONS):
            column = dataset.columns[name].reshape(len(dataset), *space.shape)
            dataset.columns[name] = column if parts[key] is space else _as_bytes(column)
    dataset.columns["actions"] = dataset.columns["actions"].reshape(len(dataset), *actions.shape or ())
    for name, own in dataset.discrete_columns(*run.raw_spaces()).items():
        dataset.columns[name] = dataset.columns[name] + own.start
        if name == "actions":
            actions = own
        else:
            parts[name.partition("/")[2] or None] = own
    return parts[None] if None in parts else spaces.Dict(parts), actions


def _as_bytes(images: Any) -> Any:
    if not isinstance(images, FrameArray):
        return images.round().clip(0, 255).astype(np.uint8)
    made = FrameArray.zeros([len(images)], replace(images.codec, dtype=np.dtype(np.uint8), background=b""))
    for rows in chunks(len(images), images):
        made[rows] = images[rows].round().clip(0, 255)
    return made
