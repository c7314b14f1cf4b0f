"""Building and calling the user's SB3 callbacks, and checking a user's override of `learn`."""

import logging
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback, ProgressBarCallback

from rlframe.algos.collecting.choice import IdleCallback
from rlframe.checkpoint.learner import nested_callbacks
from rlframe.checkpoint.run import Run
from rlframe.config.schema import Settings
from rlframe.config.targets import factory
from rlframe.errors import RunError, UsageError
from rlframe.policy.files import TOP
from rlframe.runs.folder import RunFolder

log = logging.getLogger(__name__)

_PATH_ATTRIBUTES = ("best_model_save_path", "log_path", "save_path")  # as SB3's callbacks name them


def build_user_callbacks(settings: Settings) -> dict[str, BaseCallback]:
    """With `wandb.project`, call this only once the W&B run is open, since `WandbCallback` needs it."""
    callbacks = {}
    for name, spec in settings.callbacks.own.items():
        try:
            callbacks[name] = factory(spec, f"callbacks.{name}")()
        except Exception as error:
            wandb = sys.modules.get("wandb")
            if not (wandb and type(error) is wandb.Error and wandb.run is None):
                raise
            raise UsageError(f"callbacks.{name} needs a run of W&B. Add wandb.project=NAME.") from None
        if not isinstance(callbacks[name], BaseCallback):
            raise UsageError(f"callbacks.{name}: {spec['_target_']} does not give an SB3 BaseCallback.")
    return callbacks


def keep_files_apart(callbacks: Mapping[str, BaseCallback], folder: RunFolder, settings: Settings) -> None:
    """Redirects the files that callbacks would write where the run replaces or deletes its own."""
    root = folder.path.resolve()
    places = [folder.best, folder.final, folder.displaced, folder.buffer, folder.blobs, folder.journal]
    places.append(folder.demonstrations)
    taken = {TOP, *(place.name for place in places)}
    for name, outermost in callbacks.items():
        for _, callback in nested_callbacks(name, outermost):
            is_evaluation = isinstance(callback, EvalCallback)
            for attribute in _PATH_ATTRIBUTES:
                value = getattr(callback, attribute, None)
                if not isinstance(value, str | Path) or root not in Path(value).resolve().parents:
                    continue
                inside = Path(value).resolve().relative_to(root)
                # An EvalCallback's log_path is that of its evaluations.npz, without the suffix.
                replaces_scores = is_evaluation and settings.callbacks.eval and inside == Path("evaluations")
                if replaces_scores or inside.parts[0] in taken:
                    moved = ("eval_callback" if is_evaluation else "callback_files") / inside
                    setattr(callback, attribute, type(value)(root / moved))
                    log.info(f"The run uses {inside} itself, so callbacks.{name} writes to {moved}.")


class UserCallbacks(CallbackList):
    """Calls the user's callbacks, and fails the run if one returns None.

    SB3 would take None as a request to stop, and the run would then look finished.
    """

    def __init__(self, callbacks: Mapping[str, BaseCallback]) -> None:
        super().__init__(list(callbacks.values()))
        self._names = list(callbacks)

    def _on_step(self) -> bool:
        should_continue = True
        for name, callback in zip(self._names, self.callbacks, strict=True):
            if (answer := callback.on_step()) is None:
                raise RunError(
                    f"callbacks.{name}: _on_step of {type(callback).__name__} returned nothing at step "
                    f"{self.num_timesteps:,}, which SB3 takes as a request to stop.\n"
                    "End it with `return True`, and likewise in any callback that it holds."
                )
            should_continue = should_continue and bool(answer)
        return should_continue


_MODULES_WITH_STOCK_LEARN = ("stable_baselines3.", "sb3_contrib.", "rlframe.")
_FIX_FOR_A_LOOP = "Keep such state on self, and override train or collect_rollouts in place of learn"


class CustomLearnCheck(IdleCallback):
    """Notices when a user's override of `learn` keeps state that no checkpoint can hold.

    Such state is a loop of its own, repeated calls of SB3's `learn`, or a callback that the override adds. An
    override that calls `super().learn` once is fine, since a resume runs it again up to that call.
    """

    def __init__(self, run: Run, other_callbacks: Iterable[BaseCallback]) -> None:
        super().__init__()
        self._run, self._known = run, [self, *_single_callbacks(other_callbacks)]
        self._starts = 0

    def _on_training_start(self) -> None:
        learn, self._starts = f"{type(self.model).__name__}.learn", self._starts + 1
        # `globals` and `locals` belong to the `learn` method that runs the training loop.
        if not str(self.globals.get("__name__")).startswith(_MODULES_WITH_STOCK_LEARN):
            self._run.note_unsaved(f"the local variables of {learn}", _FIX_FOR_A_LOOP)
        elif self._starts > 1:
            self._run.note_unsaved(f"how often {learn} has called SB3's", _FIX_FOR_A_LOOP)
        else:
            for callback in _single_callbacks([self.locals["callback"]]):
                if callback not in self._known and type(callback) is not ProgressBarCallback:
                    name = type(callback).__name__
                    self._run.note_unsaved(f"the {name} that {learn} adds", "Give it as callbacks.NAME")

    def on_step(self) -> bool:
        return True  # skips SB3's bookkeeping, which would cost time at every step


def _single_callbacks(callbacks: Iterable[BaseCallback]) -> Iterator[BaseCallback]:
    """Flattens any CallbackLists among the callbacks."""
    for callback in callbacks:
        yield from _single_callbacks(callback.callbacks) if isinstance(callback, CallbackList) else [callback]
