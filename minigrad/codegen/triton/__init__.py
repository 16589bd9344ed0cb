"""Skeletons for NVIDIA GPUs, in Triton."""
