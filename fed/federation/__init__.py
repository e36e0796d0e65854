"""The one round loop, with its server, clients and back ends."""
