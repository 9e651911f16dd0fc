"""Megatron's three checkpoint formats: a file for each rank, torch_dist, and the legacy model's."""
