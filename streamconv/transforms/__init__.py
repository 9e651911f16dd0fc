"""Changes from one Model to another that no format has a say in."""
