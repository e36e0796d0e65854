"""The commands, one to a file: flags in, one call, text out.

Each file has `add_arguments` and `run`. It imports the work inside `run`, so that --help does not wait for torch.
"""

# The modules that other packages may import.
__all__ = ["main"]
