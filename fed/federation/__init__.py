"""Training: what a trainer defines, a client's and the server's side of a round, and the one round loop."""

# The modules that other packages may import.
__all__ = [
    "checks",
    "client",
    "coordinator",
    "in_process",
    "loop",
    "messages",
    "optimisation",
    "privacy",
    "server",
    "state",
    "trainer",
    "trainer_pool",
]
