"""Runs graphs: cells and their versions, plans, and launching."""
