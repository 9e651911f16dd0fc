"""File formats that hold tensors. Each indexes a file as lazy tensors and lays lazy tensors out as a file."""
