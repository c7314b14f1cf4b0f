"""The built-in callbacks. Each has `at_boundary(step, is_last)`, and none changes what is learned.

They run between an update and the next collection. An SB3 callback runs inside the collection, where a
run's state cannot be saved.
"""
