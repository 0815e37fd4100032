"""A short check of an executor against NumPy, on this machine's compiler or GPU."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import numpy as np

from anydiff import init
from anydiff.api.graph import Graph
from anydiff.api.op_checking import check_executors_agree
from anydiff.ir import Variable
from anydiff.support.errors import DeviceError, Error, IndexRangeError
from anydiff.training.updaters import Nesterovs


def _weight(sd: Graph, *shape: int, dtype: str = "float32") -> Variable:
    return sd.var(f"w{len(sd.variables())}", shape=shape, dtype=dtype, init=init.Normal(0, 0.3))


def _twice_differentiated(sd: Graph, y: Variable) -> list[Variable]:
    weights = sd.variables("variable")
    first = sd.grad(sd.math.sin(y), weights)
    return [y, *first, *sd.grad(first[0] ** 2, weights)]


def functions_and_reductions(sd: Graph) -> list[Variable]:
    x = _weight(sd, 301, 67)
    return _twice_differentiated(sd, sd.nn.log_softmax(sd.nn.gelu(x) + sd.math.tanh(x).mean(0)).mean(0) + x.max(0))


def products(sd: Graph) -> list[Variable]:
    x = sd.nn.layer_norm(_weight(sd, 3, 19, 37) @ _weight(sd, 37, 21))
    return _twice_differentiated(sd, sd.nn.dot_product_attention(x, x, x, is_causal=True))


def convolutions(sd: Graph) -> list[Variable]:
    x = sd.cnn.conv2d(_weight(sd, 2, 3, 11, 9), _weight(sd, 5, 3, 3, 3), stride=2, padding=1)
    x = sd.cnn.deconv2d(sd.nn.batch_norm(x, None, None, training=True), _weight(sd, 5, 2, 4, 4), stride=2)
    return _twice_differentiated(sd, sd.cnn.max_pool2d(x, 2))


def loops_and_branches(sd: Graph) -> list[Variable]:
    y = sd.rnn.lstm(_weight(sd, 5, 3, 4, dtype="float64"), _weight(sd, 24, 4), _weight(sd, 24, 6))[0]
    (grown,) = sd.while_loop(lambda a: a.sum() < 100, lambda a: (a * 2,), (y * y + 0.1,))
    return _twice_differentiated(sd, sd.if_cond(y.sum() > 0, lambda: grown, lambda: -grown))


def indexing_and_sorting(sd: Graph) -> list[Variable]:
    x = _weight(sd, 50, 7)
    return _twice_differentiated(sd, sd.sort(x[np.arange(500) ** 2 % 50], 1).cumsum(1).mean(0) + x[x > 0].mean())


def random_numbers_and_dtypes(sd: Graph) -> list[Variable]:
    x = sd.random.uniform((1000,), -100, 100)
    return [
        x,
        sd.random.normal((1000,)),
        sd.nn.dropout(x, training=True),
        x.astype("float16") / 3,
        sd.arange(-50, 50) // 7,
    ]


def linear_algebra(sd: Graph) -> list[Variable]:
    a = _weight(sd, 2, 5, 5, dtype="float64")
    square = a @ a.mT + sd.eye(5)
    return [sd.linalg.cholesky(square), sd.linalg.solve(square, a), *sd.linalg.eigh(square), *sd.linalg.qr(a)]


def training(executor: str) -> None:
    ends = []
    for each in ("numpy", executor):
        sd = Graph(0, each)
        table, labels = _weight(sd, 20, 9), sd.placeholder("labels", ("batch",), "int64")
        loss = sd.loss.sparse_softmax_cross_entropy(sd.nn.dropout(table[labels]) @ table.T, labels)
        step = sd.train_step(loss, Nesterovs(0.1))
        for size in (7, 20, 7):
            step({labels: np.arange(size)})
        try:
            step({labels: [3, 20]})
        except IndexRangeError:
            ends.append(table.value)
    if len(ends) < 2 or not np.allclose(ends[0], ends[1], atol=1e-5):
        raise Error("the weights differ from NumPy's, or an index out of range was not refused")


def _against_numpy(build: Callable[[Graph], list[Variable]], executor: str) -> None:
    sd = Graph(0, executor)
    check_executors_agree(sd, build(sd), None, other=executor)


def selftest(executor: str) -> int:
    """Check an executor against NumPy, in under a minute."""
    Graph(0, executor)  # a missing GPU is one error, not one for each check
    graphs = [functions_and_reductions, products, convolutions, loops_and_branches, indexing_and_sorting]
    graphs += [random_numbers_and_dtypes, linear_algebra]
    checks: dict[str, Callable[[str], None]] = {g.__name__: functools.partial(_against_numpy, g) for g in graphs}
    failures = 0
    for name, check in (checks | {"training": training}).items():
        began, outcome = time.perf_counter(), "ok"
        try:
            check(executor)
        except DeviceError:
            raise
        except Error as error:
            outcome, failures = f"FAILED\n{error}", failures + 1
        print(f"{name.replace('_', ' '):<28}{time.perf_counter() - began:5.1f} s  {outcome}", flush=True)
    print(f"{executor}: {failures} checks failed" if failures else f"{executor} agrees with NumPy")
    return int(failures > 0)
