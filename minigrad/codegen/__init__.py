"""From kernels to source: a few skeletons, whose holes are filled with lowered expressions."""
