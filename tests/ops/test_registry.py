"""The tests that every op gets, from its table in `tests/samples`."""

import dataclasses
import itertools

import numpy as np
import pytest

import anydiff as ad
from anydiff.api.op_checking import check_executors_agree
from anydiff.ir import core, dtypes, namespaces
from anydiff.ir.node import free_variables, upstream
from anydiff.ir.record import allowed_dtypes, spec
from anydiff.ir.variable import producer
from anydiff.ir.verifier import verify
from tests.sampling import Refused, differentiable, dtype_cases, gradients, load_tables, outputs_to_compare

TABLES = load_tables()
OPS = {
    name: op
    for name, op in ad.registered_ops().items()
    if spec(op).builtin
    and spec(op).forward is None
    and not spec(op).traits.runs_programs  # that one is tested with ONNX import
}
DIRECT = [name for name, table in TABLES.items() if table.call is None]
ROUNDING = {dtypes.bfloat16: 4e-2, dtypes.float16: 5e-3, dtypes.float32: 2e-5}

every_table = pytest.mark.parametrize("name", TABLES)


def graph():
    return ad.Graph(seed=0, executor="numpy")


def assert_right(table, case, got, tolerance=None):
    if table.check is not None:
        return table.check(got, *case.args, **case.kwargs)
    with np.errstate(all="ignore"):
        expected = table.reference(*case.args, **case.kwargs)
    expected = list(expected) if isinstance(expected, tuple | list) else [expected]
    assert len(got) == len(expected)
    for ours, theirs in zip(got, map(np.asarray, expected), strict=True):
        assert ours.shape == theirs.shape
        assert dtypes.is_float(ours.dtype) == dtypes.is_float(theirs.dtype)
        assert (ours.dtype == bool) == (theirs.dtype == bool)
        if dtypes.is_float(ours.dtype):
            share = tolerance or ROUNDING.get(ours.dtype, table.tolerance)
            floor = share * np.abs(theirs[np.isfinite(theirs)]).max(initial=0) + 1e-300
            np.testing.assert_allclose(ours.astype("float64"), theirs, rtol=share, atol=floor)
        else:
            np.testing.assert_array_equal(ours, theirs)


def run(sd, results, feeds):
    values = sd.output(feeds, results)
    return [values[result] for result in results]


@pytest.mark.parametrize("name", OPS)
def test_op_has_a_derivative_samples_and_a_docstring(name):
    op = OPS[name]
    assert spec(op).default_derivative is not None, f"declare {name}_bp in anydiff/ops_bp"
    assert op.derivative is ad.registered_ops()[f"{name}_bp"]
    assert name in TABLES and TABLES[name].cases, f"add a table for {name} to tests/samples"
    assert op.__doc__


def test_every_public_function_has_samples():
    public = [cls for namespace, cls in namespaces.CLASSES.items() if namespace != "internal"]
    methods = [m for cls in public for m in vars(cls).values() if "anydiff.ops" in getattr(m, "__module__", "")]
    assert [m.__name__ for m in methods if m.__name__ not in TABLES and m.op is None] == []


def test_no_float_op_escapes_the_third_order(request):
    def has_floats(op, ports):
        return any(dtypes.is_float(dtype) for port in ports.values() for dtype in allowed_dtypes(op, port))

    def is_checked(table):
        smooth = (table.build(graph(), case) for case in table.cases if case.smooth)
        return any(all(differentiable(results, feeds)) for results, feeds in smooth)

    floats = [name for name, op in OPS.items() if has_floats(op, op.inputs) and has_floats(op, op.outputs)]
    unchecked = [name for name in floats if name not in TABLES or not is_checked(TABLES[name])]
    counts = f"Ops with a float input and output: {len(floats)}. Not checked to order 3: {len(unchecked)}."
    request.node.user_properties.append(("summary", counts))
    assert unchecked == []


@every_table
def test_values(name):
    for case in TABLES[name].cases:
        sd = graph()
        assert_right(TABLES[name], case, run(sd, *TABLES[name].build(sd, case)))


@every_table
def test_derivatives_to_third_order(name):
    for case in TABLES[name].cases:
        results, feeds = TABLES[name].build(graph(), case)
        outputs, wrt = differentiable(results, feeds)
        if case.smooth and outputs and wrt:
            ad.check_gradients(outputs, wrt, feeds, order=3)


def waves(sd, y):
    """The same numbers whether or not the dims are declared, and quicker to build than a draw."""
    return sd.math.cos(core(sd).ops.iota(y.shape).astype(y.dtype) + len(y.shape))


@every_table
def test_inferred_types_are_the_actual_ones(name):
    """Also with unknown dims, where the values and the gradients must be those of declared dims."""
    table = TABLES[name]
    for case in table.cases:
        values = []
        for unknown in dict.fromkeys([None, case.unknown]):
            sd = graph()
            results, feeds = table.build(sd, case, unknown)
            results += gradients(sd, results, feeds, waves)
            nodes = upstream(results)
            verify(results, nodes, [leaf for leaf in free_variables(results, nodes) if producer(leaf) is None])
            shapes = [sd.as_variable(list(result.shape), "int64") for result in results]
            arrays = run(sd, results + shapes, feeds)
            for result, array, shape in zip(results, arrays, arrays[len(results) :], strict=False):
                assert (array.dtype, array.shape) == (result.dtype, tuple(shape))
            values.append(arrays[: len(results)])
        for declared, unknown in zip(values[0], values[-1], strict=True):
            np.testing.assert_allclose(unknown.astype("float64"), declared.astype("float64"), rtol=1e-9, atol=1e-12)


def in_float64(case):
    def widened(value):
        if isinstance(value, list):
            return [widened(item) for item in value]
        return value.astype("float64") if isinstance(value, np.ndarray) and dtypes.is_float(value.dtype) else value

    return dataclasses.replace(
        case, args=tuple(map(widened, case.args)), kwargs={k: widened(v) for k, v in case.kwargs.items()}
    )


@pytest.mark.parametrize("name", DIRECT)
def test_declared_dtypes_work_and_others_are_refused(name):
    table = TABLES[name]
    for case, dtype, accepted in dtype_cases(table):
        sd = graph()
        if not accepted:
            with pytest.raises(ad.DTypeError, match=name):
                table.build(sd, case)
            continue
        results, feeds = table.build(sd, case)
        arrays = run(sd, results + gradients(sd, results, feeds), feeds)
        if table.reference is not None:
            assert_right(table, in_float64(case), arrays[: len(results)], ROUNDING.get(dtype))


@pytest.mark.parametrize("name", [n for n in DIRECT if any(port.optional for port in TABLES[n].op.inputs.values())])
def test_every_combination_of_optional_inputs(name, is_long):
    """Derivatives are checked without each input and without all, and with --long in every combination."""
    table = TABLES[name]
    optional = [port for port, declared in table.op.inputs.items() if declared.optional]
    bindings = (spec(table.op).signature.bind(*case.args, **case.kwargs) for case in table.cases if case.smooth)
    full = next((b for b in bindings if all(b.arguments.get(port) is not None for port in optional)), None)
    assert full is not None, "one case must give every optional input"
    given = dict(full.arguments)
    for kept in itertools.product([False, True], repeat=len(optional)):
        full.arguments.update({port: given[port] if keep else None for port, keep in zip(optional, kept, strict=True)})
        case, sd = dataclasses.replace(table.cases[0], args=full.args, kwargs=full.kwargs), graph()
        try:
            table.reference and table.reference(*case.args, **case.kwargs)
        except Refused:
            with pytest.raises(ad.Error, match=name):
                table.build(sd, case)
            continue
        results, feeds = table.build(sd, case)
        assert_right(table, case, run(sd, results, feeds))
        if all(differentiable(results, feeds)) and (is_long or kept.count(False) <= 1 or not any(kept)):
            ad.check_gradients(*differentiable(results, feeds), feeds, order=2)


def optimised_if_primitive(name):
    """A composite's C is made of the primitives' expressions."""
    op = TABLES[name].op
    return pytest.param(name, marks=[pytest.mark.optimised] if op and spec(op).kernel else [])


@pytest.mark.parametrize("name", [*map(optimised_if_primitive, TABLES)])
def test_native_agrees_with_numpy(name, is_long):
    for declared in [(0,), range(1, len(TABLES[name].cases))][: 1 + is_long]:
        sd = graph()
        check_executors_agree(sd, *outputs_to_compare(sd, TABLES[name], declared))


def with_one_size_changed(feeds):
    for x, array in feeds.items():
        for axis, size in enumerate(array.shape if array.size else ()):
            for other in (size + 1, size - 1):
                yield feeds | {x: array.take(np.arange(other) % size, axis)}


@pytest.mark.long
@every_table
def test_native_refuses_the_sizes_that_numpy_does(name):
    def shapes_or_error(executor):
        sd = ad.Graph(seed=0, executor=executor)
        results, feeds = TABLES[name].build(sd, case, case.unknown)
        function = sd.compile(results)
        for changed in with_one_size_changed(feeds):
            try:
                yield [array.shape for array in function(changed).values()]
            except ad.Error:
                yield "refused"

    case = TABLES[name].cases[0]
    assert list(shapes_or_error("native")) == list(shapes_or_error("numpy"))


@pytest.mark.parametrize("name", [name for name, table in TABLES.items() if table.refusals])
def test_bad_arguments_are_refused_by_name(name):
    table = TABLES[name]
    for case in table.refusals:
        sd = graph()
        with pytest.raises(case.error, match=case.message) as caught:
            results, feeds = table.build(sd, case)
            assert issubclass(case.error, ad.IndexRangeError), "only an index in the data may wait for the run"
            run(sd, results, feeds)
        assert table.call is not None or str(caught.value).startswith(name)
