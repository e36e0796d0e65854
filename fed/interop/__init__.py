"""Working with CoOp and Dassl: our trainers in their train.py, theirs in our round loop, and exports for them."""

# The modules that other packages may import.
__all__ = ["bridge", "export"]
