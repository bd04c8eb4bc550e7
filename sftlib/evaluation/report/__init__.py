"""A run's report, made from its folder alone and without torch."""
