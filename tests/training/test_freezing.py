"""Freezing, and the scopes and patterns that choose weights."""

import pickle

import numpy as np
import pytest

import anydiff as ad

FEEDS = {"x": np.float32([[1, 2], [5, -1], [0, 3]])}
WEIGHTS = ["h.0.weight", "h.0.bias", "h.1.weight", "h.10.weight", "head/weight"]


def names(variables):
    return [variable.name for variable in variables]


def summed():
    sd = ad.Graph(0, "numpy")
    loss = sum(sd.var(name, 0.0) for name in WEIGHTS) * sd.constant("h.0.mask", 1.0)
    sd.var("h.unused", 0.0)
    sd.set_loss_variables(sd.identity(loss, name="head"))
    return sd


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("h.0", WEIGHTS[:2]),
        ("h.1", ["h.1.weight"]),
        ("h.?.weight", ["h.0.weight", "h.1.weight"]),
        ("h.[01]", WEIGHTS[:3]),
        ("*weight", WEIGHTS[:1] + WEIGHTS[2:]),
        ("head", ["head/weight"]),
        ("h.0.bias", ["h.0.bias"]),
    ],
)
def test_a_pattern_means_the_same_everywhere(pattern, expected):
    def moved(sd):
        return [name for name in WEIGHTS if sd[name].value != 0]

    sd = summed()
    assert names(sd.variables("variable", match=pattern)) == expected
    assert pattern == "head" or list(sd.calculate_gradients({}, pattern)) == expected
    sd.train_step("head", ad.Sgd(1), wrt=pattern)()
    assert moved(sd) == expected
    sd = summed()
    sd.train_step("head", ad.Sgd(0, groups={pattern: {"learning_rate": 1}}))()
    assert moved(sd) == expected
    sd = summed()
    step = sd.train_step("head", ad.Sgd(1))
    sd.freeze("*")
    assert names(sd.unfreeze(pattern)) == expected
    step()
    assert moved(sd) == expected and step.count == 1


def test_dots_and_slashes_separate_scopes():
    sd = summed()
    assert names(sd.variables(scope="h.0")) == names(sd.variables(scope="h.0.")) == [*WEIGHTS[:2], "h.0.mask"]
    assert names(sd.variables(scope="head")) == ["head/weight"]
    assert names(sd.variables(scope="h", match="*.bias")) == ["h.0.bias"]
    assert sd.variables("state", scope="h") == sd.variables("state", match="h.*") == []


def test_a_name_is_not_taken_for_a_pattern():
    sd = ad.Graph()
    bracketed, _, inner = sd.var("w[0]", 1.0), sd.var("w0", 1.0), sd.var("v[1].w", 1.0)
    assert names(sd.freeze(["w[0]", "v[1]"])) == [bracketed.name, inner.name]


@pytest.mark.parametrize(
    "call",
    [
        lambda sd, text: sd.variables(scope=text),
        lambda sd, text: sd.variables(match=text),
        lambda sd, text: sd.freeze(["h.0", text]),
        lambda sd, text: sd.unfreeze(text),
        lambda sd, text: sd.train_step("head", ad.Sgd(), wrt=["h.0", text]),
        lambda sd, text: sd.train_step("head", ad.Sgd(groups={text: {"l1": 1}})),
        lambda sd, text: sd.calculate_gradients({}, text),
    ],
)
@pytest.mark.parametrize("text", ["h.2", "*.gamma", "H.0", "h.0.weigh"])
def test_what_matches_nothing_is_an_error_and_changes_nothing(call, text):
    sd = summed()
    before = sd.summary()
    with pytest.raises(ad.Error, match=text.replace("*", r"\*")):
        call(sd, text)
    assert sd.summary() == before


def test_the_end_of_a_name_gets_a_hint():
    with pytest.raises(ad.UnknownNameError, match=r'did you mean "\*bias"'):
        summed().freeze("bias")


def test_wrt_leaves_out_what_is_frozen_or_unused():
    sd = summed()
    sd.freeze(sd["h.0.bias"])
    sd.train_step("head", ad.Sgd(1), wrt="h.*")()
    assert [float(sd[name].value) for name in WEIGHTS] == [-1, 0, -1, -1, 0]


def test_only_what_was_frozen_thaws_also_in_a_copy():
    sd = summed()
    sd.freeze("*")
    for graph in (sd.copy(), pickle.loads(pickle.dumps(sd)), sd):
        graph.unfreeze("*")
        assert names(graph.variables("constant")) == ["h.0.mask"]
    assert sd.unfreeze("h.0.mask")[0].kind == "variable"


def backbone(sd, statistics, is_in_loop=False):
    x = sd.placeholder("x", ("batch", 2))
    moments = [sd.state(name, np.float32(value)) for name, value in zip(statistics, ([1, 0], [4, 1]), strict=True)]
    affine = sd.var("body.weight", [2.0, 1.0]), sd.var("body.bias", [0.0, 1.0])

    def normalized():
        return sd.nn.batch_norm(x, *moments, *affine, epsilon=0)

    features = sd.scan(lambda *_: (normalized(), None), x, length=1)[0] if is_in_loop else normalized()
    return features, sd.train_step((features @ sd.var("head", [1.0, 1.0])).sum(), ad.Sgd(0.1), outputs=[features])


@pytest.mark.parametrize("is_in_loop", [False, True])
@pytest.mark.parametrize("statistics", [("body.running_mean", "body.running_var"), ("val_3", "val_4")])
def test_a_frozen_backbone_keeps_its_features(statistics, is_in_loop):
    sd = ad.Graph(0, "numpy")
    features, step = backbone(sd, statistics, is_in_loop)
    assert names(sd.freeze("body")) == [*statistics, "body.weight", "body.bias"]
    for got in (step(FEEDS)[features], features.eval(FEEDS)):
        np.testing.assert_allclose(got, FEEDS["x"] + [-1, 1])
    sd.unfreeze("body")
    assert [sd[name].kind for name in statistics] == ["state"] * 2
    step(FEEDS)
    np.testing.assert_allclose(sd[statistics[0]].value, [1.1, 0.4 / 3])


def test_mean_and_variance_stop_together():
    sd = ad.Graph(0, "numpy")
    _, step = backbone(sd, ["mean", "variance"])
    assert names(sd.freeze("body.bias")) == ["body.bias"]
    sd.convert_to_constant("mean")
    step(FEEDS)
    assert sd["variance"].value.tolist() == [4, 1]
    assert names(sd.freeze("variance")) == ["mean", "variance"]
