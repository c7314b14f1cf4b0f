"""Snapshots of live objects that were not written with saving in mind: envs, callbacks and networks."""

from rlframe.snapshot.baseline import Baseline, Snapshot

__all__ = ["Baseline", "Snapshot"]
