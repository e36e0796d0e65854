"""Grids of runs: read from YAML, planned so that none is done twice, and spread over workers."""
