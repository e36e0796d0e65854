"""Speed and memory for `fedprompt bench`, each measured beside the plain way of doing the same work."""

# The modules that other packages may import.
__all__ = ["suite"]
