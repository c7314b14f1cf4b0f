"""The built-in callbacks: evaluation, the best model, checkpoints, logging and progress.

These are not SB3 callbacks, which run inside a collection, where a run cannot be saved. Each has a method
`at_boundary(step, is_last)`, which `training/boundary.py` calls between an update and the next collection.
None of them changes what is learned. Only `collected_data.py` and `user_callbacks.py` hold SB3 callbacks.
"""
