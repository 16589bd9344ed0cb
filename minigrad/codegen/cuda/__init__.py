"""Skeletons for NVIDIA GPUs, in CUDA C."""
