"""The neutral middle between formats: an architecture, tensors under role names, and rules that run both ways."""
