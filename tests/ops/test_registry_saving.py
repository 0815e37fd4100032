"""Every op, with its derivatives, through a file."""

import numpy as np
import pytest

import anydiff as ad
from tests.ops.test_registry import TABLES, graph
from tests.sampling import drawn, gradients


@pytest.mark.parametrize("name", TABLES)
def test_saving_is_exact(name, tmp_path):
    """The loaded graph gives the same bits, and so does a further derivative that is built on both."""
    table, sd, first, all_feeds = TABLES[name], graph(), [], {}
    for case in table.cases[:1]:
        results, feeds = table.build(sd, case, case.unknown)
        first += results + gradients(sd, results, feeds, drawn)
        all_feeds |= {x.name: value for x, value in feeds.items()}
    sd.outputs = first
    sd.save(tmp_path / "graph")
    loaded = ad.load(tmp_path / "graph", "numpy")
    assert loaded.summary() == sd.summary()
    ours, theirs = (
        each.output(all_feeds, each.outputs + gradients(each, each.outputs, each.inputs, drawn))
        for each in (loaded, sd)
    )
    for got, expected in zip(ours.values(), theirs.values(), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
