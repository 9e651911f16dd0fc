"""One file for each kind of computation. They are found without a list."""
