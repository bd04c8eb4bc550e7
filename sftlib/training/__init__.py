"""One fit, without Lightning: its data, its model, its validations and its record."""
