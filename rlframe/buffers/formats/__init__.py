"""The files that transitions come from and go to."""
