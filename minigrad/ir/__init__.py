"""The graph: nodes, their gradients, and what they mean in NumPy."""
