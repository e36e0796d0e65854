"""Adapting a client to an unlabelled stream: what an adapter defines and is given, and the hook that runs it."""

# The modules that other packages may import.
__all__ = ["adapter", "deployed", "hook", "models", "stream", "tuner"]
