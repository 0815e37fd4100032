from tests.sampling import case, floats, integers, table

table(
    "with_update",
    lambda x, state, value: x,
    case(floats(2, 3), floats(4), floats(4)),
    case(floats(3), integers(2), integers(2)),
)
