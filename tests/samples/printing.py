import anydiff as ad
from tests.sampling import case, floats, refuses, table

table("printed", lambda x, label: x, case(floats(2, 3), "x"))
table(
    "print",
    lambda x: x,
    case(floats()),
    refuses(ad.ArgumentError, "label must be a string", floats(2), 3),
    call=lambda sd, *args: sd.print(*args),
)
