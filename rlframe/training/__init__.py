"""One run from start to end: build, restore, learn, finish."""
