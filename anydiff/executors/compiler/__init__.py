"""From a flat program to a plan of kernels and buffers, for any back end."""
