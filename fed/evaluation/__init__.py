"""Protocols, the one evaluator, and tables."""
