"""Grids of runs for `fedprompt benchmark`: reading a grid's YAML file, planning its runs, and running each once."""

# The modules that other packages may import.
__all__ = ["benchmark", "grid", "plan", "workers"]
