"""The command line: a module for each verb, the Hydra application, and terminal output."""
