"""Starting a run from other runs' work: continue_from, init_from, buffer.prefill and a shorter twin."""
