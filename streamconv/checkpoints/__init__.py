"""Checkpoint formats. Each maps to and from a Model."""
