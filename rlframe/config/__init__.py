"""From overrides to validated settings. Nothing here imports torch."""
