"""The user's own callbacks."""

from collections.abc import Mapping

from stable_baselines3.common.callbacks import BaseCallback, CallbackList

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
