"""Writing what Megatron-Bridge imports and saves: torch_dist, with a run config in place of the args."""
