"""The command line: one module a verb, and terminal output."""
