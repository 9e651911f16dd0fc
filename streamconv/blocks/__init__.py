"""One file for each kind of computation. They are discovered automatically."""
