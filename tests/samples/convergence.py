import numpy as np

from tests.sampling import case, table

table("convergence_check", lambda holds, solver, reason: holds, case(np.array([True, True]), "a solver", "no reason"))
