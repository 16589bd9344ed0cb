"""From a graph to an ordered list of fused kernels, with a place in memory for each result."""
