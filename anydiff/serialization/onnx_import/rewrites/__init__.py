"""What is done to a model's nodes and tensors before they are built. Each rewrite keeps what it computes."""
