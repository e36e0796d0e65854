"""Registering one of our adapters enrols it here."""

from fed.testing.adapters import AdapterContract


class TestOurs(AdapterContract):
    ours = True
