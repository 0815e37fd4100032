"""Workloads whose sizes differ in every step."""
