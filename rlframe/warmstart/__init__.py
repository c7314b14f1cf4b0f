"""Starting a run from other runs' work: continue_from, init_from and buffer.prefill."""
