"""Training across machines: a run's back end on a server, a client at each site, and Flower between them."""

# The modules that other packages may import.
__all__ = ["addresses", "credentials", "launch", "requirements", "transport"]
