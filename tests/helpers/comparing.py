"""Everything that a finished run holds, except the clock, in a form that compares with ==."""

import csv
import hashlib
import io
import json
import pickle
import types
from collections import deque

import numpy as np
import torch
from stable_baselines3.common.save_util import load_from_zip_file
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from rlframe.buffers.storage import read_index, read_rows
from rlframe.runs.folder import RunFolder

CLOCK = {"time/fps", "time/time_elapsed", "seconds", "t"}


def differences(run, other):
    ours, theirs = contents(run), contents(other)
    return [key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)]


def contents(run):
    folder = RunFolder(run)
    checkpoint = folder.checkpoint(folder.checkpoint_steps()[-1])
    state = pickle.loads((checkpoint / "state.pkl").read_bytes())
    found = {
        "final": policy(folder.final),
        "best": policy(folder.best),
        "best.json": [path.read_text() for path in folder.best.glob("best.json")],
        "status": {k: v for k, v in status(run).items() if k not in ("resumes", "seconds")},
        "buffer": buffer_rows(folder, checkpoint),
        "buffer extras": [dict(np.load(path)) for path in checkpoint.glob("buffer.npz")],
        "buffer whole": [_loads(path.read_bytes()) for path in checkpoint.glob("buffer.pkl")],
        "generators": state["generators"],
        "callbacks": _loads(state["callbacks"]),
        "vector wrappers": _loads(state["envs"]["wrappers"]),
        "envs": [_env(pickle.loads(saved)) for saved in state["envs"]["pool"]["envs"]],
        "progress.csv": progress(run),
        "monitor": episodes(run),
        "evaluations": [dict(np.load(path)) for path in run.glob("evaluations.npz")],
        "tensorboard": events(run),
    }
    found |= {f"model.{key}": value for key, value in _loads(state["model"])["model"].items()}
    return {key: plain(value) for key, value in found.items()}


def only_run(output_dir):
    (run,) = output_dir.glob("*/*/*")
    return run


def status(run):
    return json.loads((run / "status.json").read_text())


def weights(folder):
    return plain(load_from_zip_file(folder / "model.zip", load_data=False)[1:])


def policy(folder):
    statistics = [vars(pickle.loads(path.read_bytes())) for path in folder.glob("vecnormalize.pkl")]
    return (weights(folder), statistics) if folder.exists() else None


def buffer_rows(folder, checkpoint):
    """Oldest first."""
    if (index := read_index(checkpoint)) is None:
        return None
    chunks = [
        chunk for segment in index.segments for _, chunk in read_rows(folder.buffer, segment, index.record)
    ]
    return np.concatenate(chunks)[index.start - index.end :]


def progress(run):
    with (run / "progress.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def episodes(run):
    return list(csv.DictReader((run / "train.monitor.csv").read_text().splitlines()[1:]))


def events(run):
    """(tag, step, value) in the order written."""
    files = [LegacyEventFileLoader(str(path)) for path in sorted((run / "tb").iterdir())]
    values = [(value, event.step) for file in files for event in file.Load() for value in event.summary.value]
    return [(value.tag, step, value.simple_value) for value, step in values if value.tag not in CLOCK]


def plain(value):
    if isinstance(value, torch.Tensor):
        value = value.detach().numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if key not in CLOCK}
    if isinstance(value, list | tuple | deque | np.ndarray):
        return [plain(item) for item in value]
    if isinstance(value, type | types.FunctionType):
        return value.__qualname__
    if isinstance(value, float) and np.isnan(value):
        return "nan"
    if isinstance(value, bytes):  # a pickle, whose bytes vary with what was shared in memory
        return plain(_loads(value)) if value.startswith(b"\x80\x04") and value.endswith(b".") else value
    return plain(vars(value)) if hasattr(value, "__dict__") and not hasattr(value, "_value_") else value


def _env(state):
    return state["generator"], _loads(state["fields"]), state["journal"] and state["journal"]["digest"]


def _loads(saved):
    unpickler = pickle.Unpickler(io.BytesIO(saved))
    unpickler.persistent_load = lambda reference: reference
    return unpickler.load()
