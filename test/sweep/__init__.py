"""Random work at real models' sizes, against float32 PyTorch. `make test-gpu` runs it."""
