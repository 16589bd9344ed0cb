"""Warp-specialised skeletons for sm_90, in CUDA C: some warps feed tiles, and others multiply."""
