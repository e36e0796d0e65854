"""Adaptation of a deployed client to an unlabelled stream."""
