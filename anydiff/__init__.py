"""Static graphs of named variables, differentiable to any order and compiled to native code.

The names in `__all__` are the public API. Everything in the subpackages is internal.
"""

from anydiff import init, layers, ops, ops_bp, schedules  # noqa: F401  (importing them registers the ops)
from anydiff.api.gradient_checking import check_gradients
from anydiff.api.graph import Graph, load
from anydiff.api.onnx_files import from_onnx, onnx_import, onnx_rule
from anydiff.api.op_checking import check_op
from anydiff.api.torch_modules import from_torch
from anydiff.executors.profiling import Profile
from anydiff.ir import ALL_DTYPES, FLOATS, INTEGERS, NUMBERS, Dim, Op, Variable, derivative, kernel_op, op
from anydiff.ir.complex import Complex
from anydiff.ir.registry import registered_ops
from anydiff.runtime.running import CompiledFunction, Results
from anydiff.support.errors import (
    ArgumentError,
    ConvergenceError,
    DeviceError,
    DTypeError,
    Error,
    FeedError,
    FormatError,
    GradientError,
    IndexRangeError,
    NotFiniteError,
    ShapeError,
    SignatureError,
    UnknownNameError,
    UnsupportedOpError,
)
from anydiff.support.version import VERSION as __version__  # noqa: F401
from anydiff.training import launcher as _launcher
from anydiff.training.history import History
from anydiff.training.lbfgs import LBFGS
from anydiff.training.listeners import Checkpoint, CsvLog, EarlyStopping, Listener, Run
from anydiff.training.lora import Lora, lora
from anydiff.training.metrics import Classification, Regression
from anydiff.training.step import TrainStep
from anydiff.training.updater import Updater
from anydiff.training.updaters import (
    AdaBelief,
    AdaDelta,
    AdaGrad,
    Adam,
    AdaMax,
    AdamW,
    AMSGrad,
    Nadam,
    Nesterovs,
    RmsProp,
    Sgd,
)

__all__ = [
    "ALL_DTYPES",
    "FLOATS",
    "INTEGERS",
    "LBFGS",
    "NUMBERS",
    "AMSGrad",
    "AdaBelief",
    "AdaDelta",
    "AdaGrad",
    "AdaMax",
    "Adam",
    "AdamW",
    "ArgumentError",
    "Checkpoint",
    "Classification",
    "CompiledFunction",
    "Complex",
    "ConvergenceError",
    "CsvLog",
    "DTypeError",
    "DeviceError",
    "Dim",
    "EarlyStopping",
    "Error",
    "FeedError",
    "FormatError",
    "GradientError",
    "Graph",
    "History",
    "IndexRangeError",
    "Listener",
    "Lora",
    "Nadam",
    "Nesterovs",
    "NotFiniteError",
    "Op",
    "Profile",
    "Regression",
    "Results",
    "RmsProp",
    "Run",
    "Sgd",
    "ShapeError",
    "SignatureError",
    "TrainStep",
    "UnknownNameError",
    "UnsupportedOpError",
    "Updater",
    "Variable",
    "check_gradients",
    "check_op",
    "derivative",
    "from_onnx",
    "from_torch",
    "init",
    "kernel_op",
    "layers",
    "load",
    "lora",
    "onnx_import",
    "onnx_rule",
    "op",
    "registered_ops",
    "schedules",
]

if _launcher.is_one_of_several():  # a rank may fail long before its first `fit`
    _launcher.abort_on_uncaught_errors()
