"""Skeletons for CPUs, in C."""
