"""A run's inputs: the code, data and environment variables that decide its result besides its settings.

Which modules and files a run uses is known only once it runs. So `recording` notes each one in the run's
`record`, and a later command compares that with its `project`. Neither that comparison nor storing the `code`
imports torch or runs any of the user's code.
"""
