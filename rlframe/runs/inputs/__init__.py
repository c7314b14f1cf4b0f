"""A run's inputs: the code, data and variables that decide its result besides its settings.

Which modules and files a run uses is known only once it runs. So `recording` notes each one in the run's
`record`, and a later command asks its `project` whether they are still the same. Neither that question nor
storing the `code` needs torch or runs any of the user's code.
"""
