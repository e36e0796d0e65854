"""Grids of runs for `fedprompt benchmark`: read from YAML, planned so that none repeats, and given to workers."""

# The modules that other packages may import.
__all__ = ["benchmark", "grid", "plan", "workers"]
