"""Every setting, with its default, its rule and its help. Nothing here imports torch."""
