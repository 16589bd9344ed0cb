"""From the Hub and from files to weights, and back."""
