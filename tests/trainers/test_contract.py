"""Registering one of our trainers enrols it here."""

from fed.testing.trainers import TrainerContract


class TestOurs(TrainerContract):
    ours = True
