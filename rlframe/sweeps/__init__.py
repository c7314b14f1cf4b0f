"""Many runs at once: which to start, where they run, and how they ended. Importing it leaves torch out."""
