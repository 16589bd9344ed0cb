"""Devices: their memory, their compilers, and the cache of compiled kernels."""
