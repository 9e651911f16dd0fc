"""Arithmetic on tensors. Each file has one operation: how it enters a recipe, and its kernel."""
