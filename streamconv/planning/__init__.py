"""From a job to a Plan."""
