"""From graph to graph: derivatives and substitution."""
