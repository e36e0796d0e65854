"""Speed and memory, measured beside the plain way of doing the same thing in the same run."""
