"""What every part needs: errors, locks, fork hooks, the machine's limits and atomic files."""
