"""Runs graphs: cells and their versions, plans, TinyJit."""
