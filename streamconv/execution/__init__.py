"""Engines, which hand tasks to workers, and the driver that feeds them."""
