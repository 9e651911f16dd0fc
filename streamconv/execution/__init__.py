"""Carrying out a Plan. Nothing here knows what a model is."""
