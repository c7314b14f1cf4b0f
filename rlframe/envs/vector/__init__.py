"""Adapters for envs that come vectorised, as Gymnasium's VectorEnv or SB3's VecEnv.

Stored snapshots use the names of the adapters' classes and attributes as keys, so none can be renamed.
"""
