"""Pictures of graphs, read back with an XML parser and a small reader of DOT."""

import html
import itertools
import re
import shutil
import subprocess
import time
from xml.etree import ElementTree

import numpy as np
import pytest

import anydiff as ad
from anydiff.pictures import to_dot, to_html, to_svg
from anydiff.pictures.layout import lay_out
from benchmarks.problems import Problem
from benchmarks.with_anydiff import Network

STRING = r'"(?:[^"\\\n]|\\[\\"ln])*"'
SETTINGS = rf"\[\w+={STRING}(?:, \w+={STRING})*\]"


def read_dot(text):
    """Each node's lines of text, and the edges. Anything but the three kinds of statement fails."""
    first, *statements, last = text.encode().decode().splitlines()
    assert (first, last) == ("digraph {", "}")
    labels, edges = {}, []
    for statement in statements:
        if edge := re.fullmatch(r"  (n\d+) -> (n\d+);", statement):
            edges.append((labels[edge[1]][0], labels[edge[2]][0]))
            continue
        name, settings = re.fullmatch(rf"  (graph|node|edge|n\d+) ({SETTINGS});", statement).groups()
        if label := dict(re.findall(rf"(\w+)=({STRING})", settings)).get("label"):
            unescaped = re.sub(r"\\(.)", lambda match: "\n" if match[1] == "l" else match[1], label[1:-1])
            labels[name] = html.unescape(unescaped).splitlines()
    return list(labels.values()), edges


def groups(svg):
    return ElementTree.fromstring(svg.encode()).findall("{*}g")


def read_svg(svg):
    return [[text.text for text in group.findall("{*}text")] for group in groups(svg)]


def read_html(page):
    return ElementTree.fromstring(page.replace("<details open>", '<details open="">').encode())


def shown(sd, outputs=None):
    """The boxes' lines by heading, which both formats must agree on."""
    boxes = read_svg(to_svg(sd, outputs))
    assert boxes == read_dot(to_dot(sd, outputs))[0]
    return {heading: rows for heading, *rows in boxes}


def chain(length):
    sd = ad.Graph()
    x = sd.placeholder("x", ())
    for _ in range(length):
        x = -x
    return sd


@pytest.fixture
def model():
    sd = ad.Graph(seed=0)
    x, w = sd.placeholder("x", ("batch", 3)), sd.var("w", shape=(3, 2))
    product = sd.matmul(x, w, name="product")
    scaled = sd.math.multiply(sd.state("scale", shape=(2,)), product, name="scaled")
    sd.set_loss_variables(sd.sum(scaled, axis=1, name="loss"))
    return sd


def test_boxes_and_edges(model):
    assert shown(model) == {
        "placeholder": ["x float32[batch, 3]"],
        "matmul": ["product float32[batch, 2]", "· variable w float32[3, 2]"],
        "multiply": ["scaled float32[batch, 2]", "· state scale float32[2]"],
        "sum (loss)": ["loss float32[batch]"],
    }
    assert read_dot(to_dot(model))[1] == [("placeholder", "matmul"), ("matmul", "multiply"), ("multiply", "sum (loss)")]
    tooltip = groups(to_svg(model))[-1].findtext("{*}title")
    assert "scaled float32[batch, 2]" in tooltip and "axis=" in tooltip and "keepdims=False" in tooltip


def test_each_kind_has_its_own_colour(model):
    model.grad("loss", "w")
    model.var("spare", 1.0), model.state("count", 0), model.constant("rate", 0.5)
    fills = {group.findtext("{*}text"): group.find("{*}rect").get("fill") for group in groups(to_svg(model))}
    unread = [f"1 {kind} that no op here reads" for kind in ("variable", "state", "constant")]
    assert len({fills[heading] for heading in ["placeholder", "matmul", "matmul_bp", "sum (loss)", *unread]}) == 7


def test_a_steps_loss_is_marked_and_its_states_share_a_box(model):
    model.train_step(model["loss"].mean(), ad.Adam(0.1), name="adam")
    boxes = shown(model)
    states = [
        f"{state.name} {state.dtype}[{', '.join(map(str, state.shape))}]"
        for state in model.variables("state", scope="adam")
    ]
    assert "mean (loss)" in boxes and boxes[f"{len(states)} states that no op here reads"] == states


def test_outputs_choose_a_part(model):
    assert list(shown(model, [model["product"]])) == ["placeholder", "matmul"]
    assert shown(model, [model["w"], model["w"]]) == {"variable": ["w float32[3, 2]"]}
    assert shown(model, [model.as_variable(np.float32(2))]) == {"constant": ["2.0"]}
    assert shown(model, [model.training]) == {"placeholder": ["<training> bool[]"]}
    for draw in (to_dot, to_svg):
        with pytest.raises(ad.ArgumentError, match="belongs to another graph"):
            draw(model, [chain(0)["x"]])
        with pytest.raises(ad.ArgumentError, match="at least one output"):
            draw(model, [])


def test_bodies_literals_and_unlisted_operands():
    sd = ad.Graph(seed=0)
    x = sd.placeholder("x", (5, 2))
    last, _ = sd.scan(lambda carry, item: (-(carry + item), None), np.zeros(2, "float32"), 1 - x)
    result = sd.if_cond(sd.training, lambda: sd.nn.dropout(last, 0.5), lambda: -last)
    boxes = shown(sd)
    assert boxes == shown(sd, [result]) and list(boxes) == ["placeholder", "subtract", "scan", "if_cond"]
    assert boxes["subtract"][-1].endswith(" = 1.0")
    assert boxes["scan"][-2:] == ["body: 2 ops", "· init = literal float32[2]"]
    assert boxes["if_cond"][-3:] == ["else_body: 1 op", "· pred = <training> bool[]", "· operands = <random key>"]


def test_a_size_found_in_data_is_an_edge():
    sd = ad.Graph()
    zeros = sd.zeros(sd.nonzero(sd.placeholder("x", (4,)))[0].shape)
    assert read_dot(to_dot(sd, [zeros]))[1][-1][1] == "zeros"


def test_an_empty_graph():
    assert shown(ad.Graph()) == {}
    assert read_html(to_html(ad.Graph())).findtext("p") == "Graph of 0 variables, 0 ops, 0 trainable parameters"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *((name, name) for name in ["a\"b'c", "\\N\\l\\", "<b>&amp;</b>]]>", "{a|b}; -> $x$", "重み/层", "é🙂"]),
        ("a\nb\r", r"'a\nb\r'"),
        ("\0\x1b\uffff\u2028", r"'\x00\x1b\uffff\u2028'"),
        ("\ud800", r"'\ud800'"),
        ("&" * 100_000 + "end", "&" * 17 + "…" + "&" * 15 + "end"),
    ],
    ids=itertools.count(),
)
def test_any_text_is_a_safe_name(name, text):
    sd = ad.Graph()
    weight = sd.var(f"w{name}", 1.0)
    sd.set_loss_variables(sd.math.add(sd.placeholder(name, ()), weight, name=f"y{name}"))
    sd.state(f"s{name}", 0)
    assert shown(sd)["placeholder"] == [f"{text} float32[]"]
    page = to_html(sd)
    assert len(page) < 30_000 and read_html(page).findall(".//tr")[2][0].text.startswith(text[:17])
    if shutil.which("dot"):
        drawn = subprocess.run(["dot", "-Tsvg"], input=to_dot(sd).encode(), capture_output=True, check=True).stdout
        assert f"{text} float32[]" in [line.text for line in ElementTree.fromstring(drawn).findall(".//{*}text")]
        tooltip = ElementTree.fromstring(drawn).find(".//{*}a").get("{http://www.w3.org/1999/xlink}title")
        assert tooltip.startswith(text[:17])


def test_wide_characters_get_twice_the_room():
    def width(name):
        sd = ad.Graph()
        sd.placeholder(name, ())
        return groups(to_svg(sd))[0].find("{*}rect").get("width")

    assert width("重" * 10) == width("w" * 20) != width("w" * 10)


def test_the_notebook_form_leaks_nothing_into_its_page(model):
    page = read_html(to_html(model))
    assert page.findtext("p") == "Graph of 6 variables, 3 ops, 6 trainable parameters"
    assert [row[0].text for row in page.findall("details//tr")] == ["name", *model]
    assert len(page.findall("div/{*}svg/{*}g")) == 4
    assert not page.findall(".//*[@id]") and not page.findall(".//{*}style")


def test_limits():
    sd = chain(3_000)
    with pytest.raises(ad.ArgumentError, match=r"3,001 nodes, and the limit for SVG is 3,000; .* outputs=, or use DOT"):
        to_svg(sd)
    assert len(groups(to_svg(sd, [sd.variables()[-2]]))) == 3_000
    assert len(read_dot(to_dot(sd))[0]) == 3_001
    page = to_html(sd)
    assert len(page) < 50_000 and "<svg" not in page and "2,801 more" in page
    assert len(read_html(page).findall("details[@open]//tr")) == 201


def test_too_many_edges_and_long_lists_of_operands():
    sd = ad.Graph()
    inputs = [sd.placeholder(f"x{n}", ()) for n in range(301)]
    stored = sd.stack([sd.var(f"w{n}", 1.0) for n in range(100)])
    assert shown(sd, [stored])["stack"][-2:] == ["· variable w6 float32[]", "… and 93 more"]
    for _ in range(100):
        sd.stack(inputs)
    with pytest.raises(ad.ArgumentError, match="30,100 edges, and the limit for SVG is 30,000"):
        to_svg(sd)


def test_a_deep_transformer_with_its_gradients_is_quick():
    network = Network(Problem("transformer", depth=32, heads=1, head_size=2, hidden=2), "numpy")
    network.sd.grad(network.loss, network.sd.variables("variable"))
    start = time.process_time()
    svg = to_svg(network.sd)
    assert time.process_time() - start < 2
    assert len(groups(svg)) == len(network.sd.ops()) + 2 > 1_000


@pytest.mark.parametrize("seed", range(20))
def test_nothing_in_a_layout_runs_through_a_box(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(20, 200, (40, 2)).tolist()
    sources = [rng.permutation(box)[: rng.integers(4)].tolist() for box in range(40)]
    (width, height), corners, routes = lay_out(sizes, sources)
    boxes = [(x, y, x + w, y + h) for (x, y), (w, h) in zip(corners, sizes, strict=True)]

    def overlap(a, b):
        return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]

    def box_at(x, y, side):
        (found,) = [n for n, box in enumerate(boxes) if box[0] <= x <= box[2] and box[side] == y]
        return found

    assert not any(itertools.starmap(overlap, itertools.combinations(boxes, 2)))
    swept = [(x, top, x, bottom) for route in routes for x, top, bottom in route]
    for above, below in itertools.chain.from_iterable(map(itertools.pairwise, routes)):
        assert above.bottom < below.top
        swept.append((min(above.x, below.x), above.bottom, max(above.x, below.x), below.top))
    assert not any(itertools.starmap(overlap, itertools.product(swept, boxes)))
    assert all(0 < left <= right < width and 0 < top <= bottom < height for left, top, right, bottom in boxes + swept)
    ends = [(box_at(first.x, first.top, 3), box_at(last.x, last.top, 1)) for first, *_, last in routes]
    assert sorted(ends) == sorted((source, box) for box in range(40) for source in sources[box])
    lanes = [(source, route[1]) for (source, _), route in zip(ends, routes, strict=True) if len(route) == 3]
    for (one, a), (other, b) in itertools.combinations(lanes, 2):
        assert one == other or a.x != b.x or a.bottom < b.top or b.bottom < a.top
