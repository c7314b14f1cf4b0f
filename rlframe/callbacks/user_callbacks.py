"""The user's own callbacks."""

from collections.abc import Iterable, Iterator, Mapping

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback

from rlframe.checkpoint.run import Run
from rlframe.errors import RunError


class OwnCallbacks(CallbackList):
    """SB3 takes a callback that returns nothing for one that asks to stop, so the run looks finished."""

    def __init__(self, callbacks: Mapping[str, BaseCallback]) -> None:
        super().__init__(list(callbacks.values()))
        self._names = list(callbacks)

    def _on_step(self) -> bool:
        goes_on = True
        for name, callback in zip(self._names, self.callbacks, strict=True):
            if (answer := callback.on_step()) is None:
                raise RunError(
                    f"callbacks.{name}: _on_step of {type(callback).__name__} returned nothing at step "
                    f"{self.num_timesteps:,}, which SB3 takes as a request to stop.\n"
                    "End it with `return True`, and likewise in any callback that it holds."
                )
            goes_on = goes_on and bool(answer)
        return goes_on


_LIBRARIES = ("stable_baselines3.", "sb3_contrib.", "rlframe.")
_FIX_FOR_A_LOOP = "Keep such state on self, and override train or collect_rollouts in place of learn"


class OwnLearnCheck(BaseCallback):
    """An override that calls `super().learn` once is fine: a resume runs it again up to that call."""

    def __init__(self, run: Run, other_callbacks: Iterable[BaseCallback]) -> None:
        super().__init__()
        self._run, self._known = run, [self, *_single_callbacks(other_callbacks)]
        self._starts = 0

    def _on_training_start(self) -> None:
        learn, self._starts = f"{type(self.model).__name__}.learn", self._starts + 1
        # SB3 hands callbacks the globals and the locals of the `learn` that runs the loop.
        if not str(self.globals.get("__name__")).startswith(_LIBRARIES):
            self._run.note_unsaved(f"the local variables of {learn}", _FIX_FOR_A_LOOP)
        elif self._starts > 1:
            self._run.note_unsaved(f"how often {learn} has called SB3's", _FIX_FOR_A_LOOP)
        else:
            for callback in _single_callbacks([self.locals["callback"]]):
                if callback not in self._known and type(callback) is not ProgressBarCallback:
                    name = type(callback).__name__
                    self._run.note_unsaved(f"the {name} that {learn} adds", "Give it as callbacks.NAME")

    def on_step(self) -> bool:
        return True  # without SB3's bookkeeping, since this runs at every step

    def _on_step(self) -> bool:
        return True


def _single_callbacks(callbacks: Iterable[BaseCallback]) -> Iterator[BaseCallback]:
    for callback in callbacks:
        yield from _single_callbacks(callback.callbacks) if isinstance(callback, CallbackList) else [callback]
