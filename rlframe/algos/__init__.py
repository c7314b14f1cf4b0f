"""Building a model: SB3's arguments, the env.n arithmetic and the fast engine."""
