"""Finding the attributes of a model that cannot go into model.zip. Checkpoints hold them in another way."""

import io
import pickle
from collections.abc import Collection
from typing import Any

import cloudpickle


def attributes_tied_to_run(model: Any, envs: Any, skipped: Collection[str]) -> list[str]:
    """Those that cannot be pickled, or that lead back to the model or its envs.

    An example is `model.lr_schedule = lambda _: self.rate` in a callback, which holds the whole callback.
    """
    return [
        name
        for name, value in vars(model).items()
        if name not in skipped and not _pickles_without(value, model, envs)
    ]


def _pickles_without(value: Any, *others: Any) -> bool:
    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if any(part is other for other in others):
                raise pickle.PicklingError
            return super().reducer_override(part)

    if isinstance(value, int | float | str | None):
        return True
    try:
        Pickler(io.BytesIO()).dump(value)
    except Exception:  # a user's __reduce__ may raise anything
        return False
    return True
