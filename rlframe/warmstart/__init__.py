"""How a run starts: afresh, from its own checkpoint, or from other runs' work. Read `start.py` first."""
