"""What `minigrad finetune` is made of. See docs/finetune.md."""
