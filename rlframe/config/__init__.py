"""Turning Hydra overrides into the validated settings of a run. No module here imports torch.

`compose.compose_job` is the entry point. Hydra composes the files (`hydra_internals`), the preset is merged
in (`presets`), and `job.make_job` validates the result against the classes in `schema`.
"""
