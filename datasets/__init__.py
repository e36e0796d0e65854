"""Dataset records and their loaders."""
