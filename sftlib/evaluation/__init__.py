"""Validation loss, generation, scores and the report."""
