"""What a worker does with a task. It knows no model."""
