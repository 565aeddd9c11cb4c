"""Finding the split of layers, and the recompute, with the least step time that fits."""
