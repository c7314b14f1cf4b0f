"""The machine around a run: cores and memory, signals, output streams and SLURM. Nothing imports torch."""
