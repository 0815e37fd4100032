"""Running graphs: the NumPy interpreter, the compiler, and the back ends that run its plans."""
