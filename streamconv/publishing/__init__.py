"""From DST as it is found to a whole output: the lease, staging, checks, publishing and versions."""
