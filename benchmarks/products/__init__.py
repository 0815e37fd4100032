"""A sweep of matrix products of many shapes."""
