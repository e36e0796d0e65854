"""Adapting a deployed client to an unlabelled stream: what an adapter defines, and the hook that runs one."""

# The modules that other packages may import.
__all__ = ["adapter", "hook"]
