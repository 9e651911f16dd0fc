"""Changes from one Model to another that do not depend on the format."""
