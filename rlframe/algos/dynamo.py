"""Building, saving and loading optimisers without importing torch's compiler, which takes seconds."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer

_lock = threading.RLock()


@contextmanager
def without_importing_dynamo() -> Iterator[None]:
    """Meanwhile, three of `Optimizer`'s methods run without the decorator that imports `torch._dynamo`.

    The decorator only keeps the compiler out of them, so it has no effect until that has been imported.
    """
    if "torch._dynamo" in sys.modules:
        yield
        return
    with _lock:
        methods = {
            name: vars(Optimizer)[name] for name in ("add_param_group", "state_dict", "load_state_dict")
        }
        decorated = {name: method for name, method in methods.items() if _is_hidden_from_dynamo(method)}
        for name, method in decorated.items():
            setattr(Optimizer, name, method.__wrapped__)
        try:
            yield
        finally:
            for name, method in decorated.items():
                if vars(Optimizer)[name] is method.__wrapped__:  # unless the user has patched it meanwhile
                    setattr(Optimizer, name, method)


def _is_hidden_from_dynamo(method: object) -> bool:
    return getattr(method, "__globals__", {}).get("__name__") == "torch._compile"
