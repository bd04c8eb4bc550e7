"""Writing, finding, verifying and exporting checkpoints."""
