"""What a model may ask of a framework. Each framework answers in its own fastest form."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

# A framework's array. Models use only what all share: arithmetic, `@`, indexing, `shape`, `T`, `mT`, and
# `reshape`, `sum`, `mean`, `cumsum` and `diagonal` with positional arguments.
Array: TypeAlias = Any
Function: TypeAlias = Callable[[Array], Array]
Named: TypeAlias = dict[str, Array]

ODE_RTOL, ODE_ATOL, ODE_MAX_STEPS = 1e-6, 1e-6, 256


class Adapter(ABC):
    """A model's weights and batch norm's running moments in one framework, and the operations on them.

    A `layer` is the prefix of its weights' names. The adapter chooses the layouts of images and of each `layer.weight`.
    `form` chooses among a rival's ways to do one thing, such as "forward" or "reverse" for a Jacobian.
    """

    channel_axis = 1

    exp: Function
    log: Function
    sqrt: Function
    sin: Function
    cos: Function
    tanh: Function
    sigmoid: Function
    softplus: Function
    relu: Function
    relu6: Function
    elu: Function
    gelu: Function
    silu: Function
    zeros_like: Function
    cholesky: Function
    unstack: Callable[[Array], Sequence[Array]]
    transpose: Callable[[Array, tuple[int, ...]], Array]
    concat: Callable[[Sequence[Array], int], Array]
    einsum: Callable[..., Array]
    complex: Callable[[Array, Array], Array]
    rfft: Function
    irfft: Callable[[Array, int], Array]
    vmap: Callable[[Callable[..., Any]], Callable[..., Any]]
    # Of a velocity, which takes an adapter and a state; a start; and times. PyTorch and JAX themselves have none.
    odeint: Callable[[Callable[[Adapter, Array], Array], Array, Array], Array]

    def __init__(self, weights: Named, moments: Named, form: str = "") -> None:
        self.weights, self.moments, self.form = weights, moments, form

    def with_weights(self, weights: Named) -> Self:
        return type(self)(weights, self.moments, self.form)

    def affine(self, layer: str) -> tuple[Array, Array | None]:
        return self.weights[f"{layer}.weight"], self.weights.get(f"{layer}.bias")

    # Arrays

    def rows(self, x: Array) -> Array:
        """`x` with all axes but the last merged, if the framework is faster so."""
        return x.reshape((-1, x.shape[-1]))

    @abstractmethod
    def eye(self, size: int, like: Array) -> Array: ...

    @abstractmethod
    def norm(self, x: Array, axes: tuple[int, ...]) -> Array: ...

    @abstractmethod
    def take(self, table: Array, indices: Array) -> Array:
        """Rows of a matrix."""

    @abstractmethod
    def segment_sum(self, x: Array, segments: Array, count: int) -> Array: ...

    @abstractmethod
    def solve_lower(self, triangle: Array, b: Array) -> Array: ...

    @abstractmethod
    def scan(self, body: Callable[[Array], Array], start: Array, trips: int) -> Array:
        """The value after each trip, stacked."""

    # Layers

    @abstractmethod
    def linear(self, layer: str, x: Array) -> Array: ...

    def perceptron(self, name: str, x: Array, activation: Function) -> Array:
        """The layers `name0`, `name1` and so on, with `activation` between them."""
        x, n = self.linear(f"{name}0", x), 1
        while f"{name}{n}.weight" in self.weights:
            x, n = self.linear(f"{name}{n}", activation(x)), n + 1
        return x

    def mix_channels(self, matrix: Array, x: Array) -> Array:
        """Of (batch, channels, points)."""
        return matrix @ x

    def embedding(self, layer: str, indices: Array) -> Array:
        return self.take(self.weights[f"{layer}.table"], indices)

    def mean_embedding(self, layer: str, bags: Array) -> Array:
        """The mean embedding of each row of indices."""
        return self.embedding(layer, bags).mean(1)

    @abstractmethod
    def conv(self, layer: str, x: Array, stride: int = 1, padding: int = 0, groups: int = 1) -> Array: ...

    @abstractmethod
    def deconv(self, layer: str, x: Array, stride: int, padding: int) -> Array: ...

    @abstractmethod
    def max_pool(self, x: Array) -> Array:
        """Over squares of 2 by 2 pixels."""

    @abstractmethod
    def upsample(self, x: Array) -> Array:
        """Each pixel as 2 by 2."""

    def as_pixel(self, x: Array) -> Array:
        """Each row as an image of one pixel."""
        return x.reshape((*x.shape, 1, 1) if self.channel_axis == 1 else (x.shape[0], 1, 1, x.shape[1]))

    def mean_pixel(self, x: Array) -> Array:
        return x.mean((2, 3) if self.channel_axis == 1 else (1, 2))

    @abstractmethod
    def batch_norm(self, layer: str, x: Array) -> Array:
        """Of images or of `rows`. It updates the running moments."""

    @abstractmethod
    def layer_norm(self, layer: str, x: Array) -> Array: ...

    @abstractmethod
    def group_norm(self, layer: str, x: Array, groups: int) -> Array: ...

    @abstractmethod
    def lstm(self, layer: str, x: Array) -> Array:
        """From (time, batch, features) to each time's hidden state."""

    @abstractmethod
    def attention(self, q: Array, k: Array, v: Array, causal: bool) -> Array:
        """Of (batch, heads, length, features)."""

    # Losses

    def squared_error(self, x: Array, target: Array) -> Array:
        """The mean."""
        return ((x - target) ** 2).mean()

    @abstractmethod
    def cross_entropy(self, logits: Array, labels: Array) -> Array:
        """The mean. The classes are on the last axis, and `logits` may be `rows`."""

    @abstractmethod
    def binary_cross_entropy(self, logits: Array, target: Array) -> Array:
        """The sum."""

    # Derivatives

    @abstractmethod
    def grad_and_aux(self, f: Callable[[Array], tuple[Array, Any]], x: Array) -> tuple[Array, Any]:
        """The gradient of the sum of `f`'s first result, and its second result."""

    def value_and_grad(self, f: Function, x: Array) -> tuple[Array, Array]:
        return self.grad_and_aux(lambda x: (f(x),) * 2, x)[::-1]

    def grad(self, f: Function, x: Array) -> Array:
        return self.value_and_grad(f, x)[1]

    @abstractmethod
    def jvp(self, f: Function, x: Array, dx: Array) -> tuple[Array, Array]: ...

    @abstractmethod
    def plane_laplacian(self, f: Function, points: Array) -> Array:
        """One axis at a time, of an `f` from (points, 2) to (points, 1). The result is a vector."""

    @abstractmethod
    def laplacian(self, f: Function, points: Array) -> Array:
        """At each row of `points`, of an `f` that reduces the last axis."""

    @abstractmethod
    def jacobian(self, f: Function, x: Array) -> Array:
        """At a vector or at each row of a matrix, of an `f` that maps the last axis."""

    def hessian(self, f: Function, x: Array) -> Array:
        return self.jacobian(lambda x: self.grad(f, x), x)

    @abstractmethod
    def weight_gradients(self, f: Callable[..., Array], *data: Array) -> tuple[Array, Named]:
        """The scalar `f(self, *data)`, and its gradient by each weight."""

    def weight_jacobian(self, f: Callable[..., Array], *data: Array) -> Named:
        """Of an `f` with a result for each example. The rivals' own Jacobians are far slower than this."""
        return self.vmap(lambda *example: self.weight_gradients(f, *example)[1])(*data)
