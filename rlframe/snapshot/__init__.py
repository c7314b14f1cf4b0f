"""Snapshots of live objects that were not written with saving in mind: envs, callbacks and networks.

`baseline` is the entry point. `tracking` finds the objects and detects their changes, `contents` reads and
writes each kind of object, `pickling` serialises the changes, and `blobs` stores large data only once.
"""

from rlframe.snapshot.baseline import Baseline, Snapshot

__all__ = ["Baseline", "Snapshot"]
