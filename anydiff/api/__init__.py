"""What users call first: `Graph`, loading, copying and the checkers."""
