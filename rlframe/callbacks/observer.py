"""What the built-in callbacks have in common."""

from typing import Protocol


class Observer(Protocol):
    """Runs between an update and the next collection, and never changes what is learned.

    An SB3 callback would run inside the collection, where the state is not whole.
    """

    def at_boundary(self, step: int, is_last: bool) -> None: ...
