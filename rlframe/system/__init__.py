"""The machine around a run: cores and memory, processes, signals and SLURM."""
