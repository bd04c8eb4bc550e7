"""Attention over a pack: its masks, and kernels whose cost follows the tree and not the square."""
