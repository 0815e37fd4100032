# Written by `make generate` from the registry. Edit the ops, not this file.
from collections.abc import Callable, Sequence
from typing import Any

from anydiff.ir.complex import Complex, ComplexLike
from anydiff.ir.dims import Size
from anydiff.ir.dtypes import DTypeLike
from anydiff.ir.types import Axes, Ints, Operand, ShapeLike
from anydiff.ir.variable import Variable

CLASSES: dict[str, type]

def add_op(namespace: str, op: Any, definition: Callable[..., Any]) -> None: ...
def add_function(namespace: str, build: Callable[..., Any]) -> None: ...

class Namespace:
    def __init__(self, graph: Any) -> None: ...

class InternalOps(Namespace):
    def accumulate(self, total: Operand, term: Operand, *, name: str | None = None) -> Variable:
        """`total + term` in float64. A cast between them would hide a loop's sum of products from the planner."""
    def attention_weights(self, scores: Operand, *, name: str | None = None) -> Variable:
        """The softmax along the last axis, except that a row of -inf gives zeros."""
    def barrier(self, x: Operand, after: Sequence[Operand], *, name: str | None = None) -> Variable:
        """`x`, once `after` have been computed. No executor merges work on the result with equal work on `x`."""
    def check_index(self, indices: Operand, size: Size, wrap: bool = True, message: str = "", *, name: str | None = None) -> Variable:
        """`indices`, each from 0 to `size - 1`. A negative one counts from the end if `wrap`, and is else an error.

        The error speaks of an index and an axis, unless there is a `message` for `index_out_of_range`."""
    def cofactors(self, a: Operand, directions: Sequence[Operand], *, name: str | None = None) -> Variable:
        """The gradient of `det`, differentiated once along each direction. It never divides by a singular value."""
    def complete_qr(self, a: Operand, *, name: str | None = None) -> tuple[Variable, Variable]:
        """`qr` with a square `q`."""
    def convergence_check(self, holds: Operand, solver: str, reason: str, *, name: str | None = None) -> Variable:
        """`holds`, or a `ConvergenceError` if any of it is false. Use the result, or the check is not run."""
    def convolve(self, x: Operand, weight: Operand, stride: Any, padding: Any, dilation: Any, groups: int, *, name: str | None = None) -> Variable:
        """The cross-correlation of (batch, in, ...) with (out, in / groups, ...). `padding` holds pairs."""
    def convolve_input(self, y: Operand, weight: Operand, size: Any, stride: Any, padding: Any, dilation: Any, groups: int, *, name: str | None = None) -> Variable:
        """The adjoint of `convolve` in `x`, whose spatial `size` is given."""
    def convolve_weight(self, x: Operand, y: Operand, kernel: Any, stride: Any, padding: Any, dilation: Any, groups: int, *, name: str | None = None) -> Variable:
        """The adjoint of `convolve` in `weight`, whose `kernel` size is given."""
    def count_up(self, count: Operand, *, name: str | None = None) -> Variable:
        """0 to `count - 1`: the way from a computed number to a size."""
    def dft(self, x: Operand, length: Size, kind: str, *, name: str | None = None) -> Variable:
        """NumPy's function `kind` of the `length` points, but with no division by their number."""
    def eigh_resolvent(self, a: Operand, w: Operand, v: Operand, b: Operand, used: Operand, *, name: str | None = None) -> Variable:
        """`pinv(w[j] * I - a) @ b[:, j]` as column j where `used[j]`, and else 0.

        `w` and `v` must be `eigh` of the symmetric `a`. The result is smooth in `a` even where the other
        vectors are not, so the whole gradient goes to `a`."""
    def einstein_sum(self, operands: Sequence[Operand], subscripts: str, *, name: str | None = None) -> Variable:
        """`einsum`, with its operands in a list."""
    def fast_dft(self, x: Operand, length: Size, kind: str, *, name: str | None = None) -> Variable:
        """`dft`, in time `length * log(length)`."""
    def full_svd(self, a: Operand, *, name: str | None = None) -> tuple[Variable, Variable, Variable]:
        """`svd` with square `u` and `vh`."""
    def gather_at(self, x: Operand, indices: Sequence[Operand], *, name: str | None = None) -> Variable:
        """`x[i, j, ...]`, with one index array for each leading axis, broadcast together."""
    def getitem(self, x: Operand, index: Any, *, name: str | None = None) -> Variable:
        """`x[index]`."""
    def group_rows(self, rows: Operand, *, name: str | None = None) -> tuple[Variable, Variable, Variable]:
        """Equal rows as groups, in sorted order: each group's first row, each row's group, and each group's size."""
    def iota(self, shape: ShapeLike, *, name: str | None = None) -> Variable:
        """0, 1, 2, ... in row-major order."""
    def largest_singular_value(self, matrix: Operand, u: Operand, v: Operand, iterations: int, epsilon: float, *, name: str | None = None) -> Variable:
        """`u @ matrix @ v`, for estimates of the singular vectors. In training, power iterations improve those first."""
    def logistic_loss(self, x: Operand, target: Operand, *, name: str | None = None) -> Variable:
        """The binary cross-entropy of each logit."""
    def lyapunov_solve(self, a: Operand, w: Operand, v: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """The `y` for which `a @ y + y @ a` is `b`.

        `w` and `v` must be `eigh` of the symmetric `a`. The result is smooth in `a` even where the vectors are not, so the
        whole gradient goes to `a`."""
    def max_pool_indices(self, x: Operand, rank: int, kernel_size: Ints, stride: Ints | None = None, padding: Ints | str = 0, dilation: Ints = 1, ceil_mode: bool = False, *, name: str | None = None) -> Variable:
        """The flat index, among the last `rank` axes, of each window's first largest value. -1 if it is all padding."""
    def overlap_add(self, x: Operand, size: Any, stride: Any, dilation: Any, *, name: str | None = None) -> Variable:
        """Each window added back at its place, in an array whose last axes are `size`."""
    def power_norm(self, x: Operand, p: float, axis: tuple[int, ...], *, name: str | None = None) -> Variable:
        """`sum(abs(x) ** p) ** (1 / p)` over `axis`, which is kept. No power overflows or underflows on the way."""
    def printed(self, x: Operand, label: str, *, name: str | None = None) -> Variable:
        """`x`, once it has been written to standard output."""
    def pseudo_inverse(self, a: Operand, rcond: float | None = None, epsilon: float = 2.220446049250313e-16, *, name: str | None = None) -> tuple[Variable, Variable, Variable]:
        """The pseudo-inverse, the rank, and whether `rcond` dropped a singular value that is more than rounding.

        `epsilon` is the precision that `a` was computed in."""
    def random_bits(self, key: Operand, counter: Operand, *, name: str | None = None) -> Variable:
        """Threefry-2x32 with 20 rounds (Salmon et al., 2011). The low half of each number is its first word."""
    def reduce_max(self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """`max`, except that an empty axis gives -inf, or false."""
    def reduced_qr(self, a: Operand, *, name: str | None = None) -> tuple[Variable, Variable]:
        """`qr` with no more columns in `q` than `a` has."""
    def reduced_svd(self, a: Operand, *, name: str | None = None) -> tuple[Variable, Variable, Variable]:
        """`svd` with one pair of vectors for each singular value."""
    def reflection_signs(self, a: Operand, *, name: str | None = None) -> Variable:
        """For each column of `qr`'s `q`: 1, or -1 where LAPACK skipped a reflection that would only have negated it."""
    def renormed_rows(self, indices: Operand, weight: Operand, max_norm: float, norm_type: float, *, name: str | None = None) -> Variable:
        """The rows at `indices`, scaled to a norm of at most `max_norm`. The gradient passes straight through that."""
    def running_product(self, x: Operand, axis: int, *, name: str | None = None) -> Variable:
        """Each element multiplied by all before it."""
    def running_sum(self, x: Operand, axis: int, *, name: str | None = None) -> Variable:
        """Each element added to all before it."""
    def scaled_power(self, c: Operand, x: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`c * x ** b`, and 0 wherever `c` is 0. Derivatives of `power` at any order are of this form."""
    def scatter_at(self, x: Operand, indices: Sequence[Operand], updates: Operand, mode: str, *, name: str | None = None) -> Variable:
        """A copy of `x` with `updates` combined in where `gather_at` would read. In "set", the last one wins."""
    def singular_values(self, a: Operand, *, name: str | None = None) -> Variable:
        """`svd` without the vectors."""
    def size_value(self, size: Any, dtype: DTypeLike, *, name: str | None = None) -> Variable:
        """A dim, or a formula of dims, as a scalar."""
    def sliding_windows(self, x: Operand, kernel: Any, stride: Any, dilation: Any, *, name: str | None = None) -> Variable:
        """The windows over the last `len(kernel)` axes, shaped (..., *positions, *kernel)."""
    def stable_order(self, x: Operand, axis: int, *, name: str | None = None) -> Variable:
        """The indices that sort `x` along `axis`. Equal elements keep their order, and NaN comes last."""
    def strided_slice(self, x: Operand, spans: Any, *, name: str | None = None) -> Variable:
        """`x[start:stop:step, ...]`, with one span for each axis."""
    def svd_resolvent(self, a: Operand, u: Operand, s: Operand, v: Operand, b: Operand, used: Operand, *, name: str | None = None) -> tuple[Variable, Variable]:
        """`eigh_resolvent` of `[[0, a], [a.mT, 0]]` at `s`, on `b` above zeros. It gives `y` above `z`.

        `u`, `s` and `v.mT` must be the reduced `svd` of `a`. Column j leaves out the eigenvalue `-s[j]` too,
        which adds nothing to a gradient but would cancel badly where it is small."""
    def true_positions(self, mask: Operand, *, name: str | None = None) -> Variable:
        """The indices of the true elements, with one row for each axis."""
    def unslice(self, x: Operand, shape: ShapeLike, spans: Any, *, name: str | None = None) -> Variable:
        """Zeros of `shape`, with `x` written into the slice."""
    def update_at(self, x: Operand, index: Any, updates: Operand, mode: str, *, name: str | None = None) -> Variable:
        """`x.at[index].set(updates)`, and its kin."""
    def with_update(self, x: Operand, state: Operand, value: Operand, *, name: str | None = None) -> Variable:
        """`x`. A training step that uses it also stores `value` in `state`."""

class BitwiseOps(Namespace):
    def bitwise_and(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a & b`."""
    def bitwise_not(self, x: Operand, *, name: str | None = None) -> Variable:
        """`~x`."""
    def bitwise_or(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a | b`."""
    def bitwise_xor(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a ^ b`."""
    def hamming_distance(self, a: Operand, b: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """How many bits differ between `a` and `b`, over `axis` or in all. `axis=()` gives a count for each element."""
    def left_shift(self, x: Operand, shift: Operand, *, name: str | None = None) -> Variable:
        """`x << shift`. A negative shift, or one of the dtype's width or more, gives 0."""
    def right_shift(self, x: Operand, shift: Operand, *, name: str | None = None) -> Variable:
        """`x >> shift`, keeping the sign. A negative shift, or one of the dtype's width or more, leaves only that."""
    def rotate_left(self, x: Operand, shift: Operand, *, name: str | None = None) -> Variable:
        """`x << shift`, with the bits that leave coming in again on the right. A negative shift rotates the other way."""
    def rotate_right(self, x: Operand, shift: Operand, *, name: str | None = None) -> Variable:
        """`x >> shift`, with the bits that leave coming in again on the left. A negative shift rotates the other way."""

class RandomOps(Namespace):
    def bernoulli(self, shape: ShapeLike, p: Operand = 0.5, dtype: DTypeLike = "float32", *, name: str | None = None) -> Variable:
        """1 with probability `p`, and otherwise 0. It has no gradient. A fed `p` outside 0 to 1 is an `IndexRangeError`."""
    def binomial(self, shape: ShapeLike, n: Operand, p: Operand = 0.5, dtype: DTypeLike = "int64", *, name: str | None = None) -> Variable:
        """The number of successes in `n` trials of probability `p`. It has no gradient.

        `n` is at most 2 ** 36, and must fit an integer `dtype`. A fed `n` or `p` that is out of range is an
        `IndexRangeError`."""
    def categorical(self, shape: ShapeLike, logits: Operand, *, name: str | None = None) -> Variable:
        """Classes, drawn with the probabilities `softmax(logits)` of the last axis. The other axes broadcast to `shape`.

        A logit of -inf is never drawn. Running it on a row with NaN, +inf or nothing but -inf is an `IndexRangeError`."""
    def exponential(self, shape: ShapeLike, scale: Operand = 1.0, dtype: DTypeLike | None = None, *, name: str | None = None) -> Variable:
        """Exponential numbers of mean `scale`, which is one over the rate. Differentiable in it."""
    def log_normal(self, shape: ShapeLike, mean: Operand = 0.0, sigma: Operand = 1.0, dtype: DTypeLike | None = None, *, name: str | None = None) -> Variable:
        """Numbers whose logarithm is normal, of `mean` and standard deviation `sigma`. Differentiable in both."""
    def normal(self, shape: ShapeLike, loc: Operand = 0.0, scale: Operand = 1.0, dtype: DTypeLike | None = None, *, name: str | None = None) -> Variable:
        """Normal numbers of mean `loc` and standard deviation `scale`, differentiable in both."""
    def truncated_normal(self, shape: ShapeLike, loc: Operand = 0.0, scale: Operand = 1.0, dtype: DTypeLike | None = None, *, lower: float = -2.0, upper: float = 2.0, name: str | None = None) -> Variable:
        """`loc + scale * z`, where `z` is standard normal given that it lies between `lower` and `upper`.

        So the bounds count standard deviations, and either may be infinite. Differentiable in `loc` and `scale`."""
    def uniform(self, shape: ShapeLike, low: Operand = 0.0, high: Operand = 1.0, dtype: DTypeLike | None = None, *, name: str | None = None) -> Variable:
        """Uniform numbers from `low` up to `high`, differentiable in both.

        The bounds are rounded to `dtype`. No draw is `high`, unless that is `low` too."""

class FftOps(Namespace):
    def fft(self, a: ComplexLike, n: Size | None = None, axis: int = -1, norm: str | None = None, *, name: str | None = None) -> Complex:
        """The discrete Fourier transform along `axis`, which is first cut or padded with zeros to `n` points.

        `norm` says which direction is divided by the length: "backward", the default, or "forward". With "ortho" both are
        divided by its square root."""
    def fft2(self, a: ComplexLike, s: Sequence[Size] | None = None, axes: Axes = (-2, -1), norm: str | None = None, *, name: str | None = None) -> Complex:
        """`fft` over two `axes`, with the lengths `s`."""
    def fftfreq(self, n: Size, d: Operand = 1.0, dtype: DTypeLike | None = None, *, name: str | None = None) -> Variable:
        """The frequency of each element of `fft`'s result, in cycles per unit, for `n` samples that lie `d` apart."""
    def fftn(self, a: ComplexLike, s: Sequence[Size] | None = None, axes: Axes = None, norm: str | None = None, *, name: str | None = None) -> Complex:
        """`fft` over `axes`, by default all or the last `len(s)`, with the lengths `s`."""
    def fftshift(self, x: ComplexLike, axes: Axes = None, *, name: str | None = None) -> Any:
        """`x`, real or complex, rolled so that frequency 0 is in the middle of each of `axes`, by default all."""
    def ifft(self, a: ComplexLike, n: Size | None = None, axis: int = -1, norm: str | None = None, *, name: str | None = None) -> Complex:
        """The inverse of `fft`."""
    def ifft2(self, a: ComplexLike, s: Sequence[Size] | None = None, axes: Axes = (-2, -1), norm: str | None = None, *, name: str | None = None) -> Complex:
        """`ifft` over two `axes`, with the lengths `s`."""
    def ifftn(self, a: ComplexLike, s: Sequence[Size] | None = None, axes: Axes = None, norm: str | None = None, *, name: str | None = None) -> Complex:
        """`ifft` over `axes`, by default all or the last `len(s)`, with the lengths `s`."""
    def ifftshift(self, x: ComplexLike, axes: Axes = None, *, name: str | None = None) -> Any:
        """The inverse of `fftshift`, which differs from it at an odd length."""
    def irfft(self, a: ComplexLike, n: Size | None = None, axis: int = -1, norm: str | None = None, *, name: str | None = None) -> Variable:
        """The inverse of `rfft`: `n` real points, by default `2 * (m - 1)` for `m` frequencies. Missing ones are 0."""
    def irfft2(self, a: ComplexLike, s: Sequence[Size] | None = None, axes: Axes = (-2, -1), norm: str | None = None, *, name: str | None = None) -> Variable:
        """`irfft` over two `axes`, with the lengths `s`. The last of the axes is the one that holds half of the frequencies."""
    def irfftn(self, a: ComplexLike, s: Sequence[Size] | None = None, axes: Axes = None, norm: str | None = None, *, name: str | None = None) -> Variable:
        """`irfft` over `axes`, by default all or the last `len(s)`, with the lengths `s`. The last of the axes is the one that holds half of the frequencies."""
    def rfft(self, a: Operand, n: Size | None = None, axis: int = -1, norm: str | None = None, *, name: str | None = None) -> Complex:
        """`fft` of a real array: the `n // 2 + 1` frequencies that are not negative. The others are their conjugates."""
    def rfft2(self, a: ComplexLike, s: Sequence[Size] | None = None, axes: Axes = (-2, -1), norm: str | None = None, *, name: str | None = None) -> Complex:
        """`rfft` over two `axes`, with the lengths `s`. The last of the axes is the one that holds half of the frequencies."""
    def rfftfreq(self, n: Size, d: Operand = 1.0, dtype: DTypeLike | None = None, *, name: str | None = None) -> Variable:
        """`fftfreq` for `rfft`."""
    def rfftn(self, a: ComplexLike, s: Sequence[Size] | None = None, axes: Axes = None, norm: str | None = None, *, name: str | None = None) -> Complex:
        """`rfft` over `axes`, by default all or the last `len(s)`, with the lengths `s`. The last of the axes is the one that holds half of the frequencies."""
    def stft(self, x: ComplexLike, n_fft: Size, hop_length: Size | None = None, win_length: Size | None = None, window: Operand | None = None, center: bool = True, pad_mode: str = "reflect", normalized: bool = False, onesided: bool | None = None, *, name: str | None = None) -> Complex:
        """The spectra of frames of `n_fft` samples along the last axis, shaped (..., frequencies, frames), as in PyTorch.

        A frame begins every `hop_length` samples, by default `n_fft // 4`. It is multiplied by `window`, which is ones by
        default, has `win_length` elements, and is centred in the frame. With `center`, the signal first gets `n_fft // 2`
        samples at each end, in `sd.pad`'s `pad_mode`. `normalized` divides by the square root of `n_fft`. `onesided` keeps
        the frequencies of `rfft`, and is the default for a real signal."""

class LinalgOps(Namespace):
    def band_part(self, x: Operand, num_lower: int, num_upper: int, *, name: str | None = None) -> Variable:
        """Each matrix with zeros outside its main diagonal, `num_lower` below it and `num_upper` above it.

        A negative count keeps that whole triangle."""
    def cg(self, matvec: Callable[..., Any], b: Any, x0: Any = None, *, tolerance: float | None = None, max_trips: int | None = None, preconditioner: Callable[..., Any] | None = None, name: str | None = None) -> Any:
        """The `x` for which `matvec(x)` is `b`, by conjugate gradients, for a symmetric positive definite matrix.

        `b` is an array of any shape, or tuples, lists and dicts of them, taken together as one vector. `x0` is a first
        guess, and `preconditioner(r)` approximates the inverse. Both functions may use outer variables.

        It ends when the residual's norm is at most `tolerance` times that of `b`: by default 1e-6 in float32 and 1e-12 in
        float64. If that takes more than `max_trips`, by default 10 for each unknown and at least 100, running it is a
        `ConvergenceError`. The derivative is that of the exact solution. It is one more solve, so it stores no trips."""
    def cho_solve(self, c_and_lower: tuple[Operand, bool], b: Operand, *, name: str | None = None) -> Variable:
        """`solve` with a matrix's Cholesky factor `c`, as in SciPy: `cho_solve((sd.linalg.cholesky(a), True), b)`.

        `lower` says which triangle of `c` holds the factor. The other is not read."""
    def cholesky(self, a: Operand, *, upper: bool = False, name: str | None = None) -> Variable:
        """The lower triangular `y` for which `y @ y.mT` is `a`, or with `upper` its transpose.

        As in NumPy, only that triangle of `a` is read, so the other has gradient 0. A matrix that is
        not positive definite is an error when the graph runs, and one that is not finite gives NaN."""
    def cross(self, a: Operand, b: Operand, axis: int = -1, *, name: str | None = None) -> Variable:
        """The cross product of the vectors of size 3 along `axis`. The other axes broadcast."""
    def det(self, a: Operand, *, name: str | None = None) -> Variable:
        """The determinant of each matrix, or NaN for one that is not finite.

        Its derivatives of every order are right at singular matrices too. For a matrix of size n, that
        of order k takes memory for n ** k numbers."""
    def diag(self, x: Operand, k: int = 0, *, name: str | None = None) -> Variable:
        """The square matrix with the vector `x` on its diagonal `k`, or the diagonal `k` of the matrix `x`."""
    def diagonal(self, x: Operand, offset: int = 0, axis1: int = -2, axis2: int = -1, *, name: str | None = None) -> Variable:
        """The diagonal `offset` of the matrices along `axis1` and `axis2`, as the result's last axis.

        As in NumPy, the default axes are the last two here, and the first two in the method `x.diagonal()`."""
    def eigh(self, a: Operand, UPLO: str = "L", *, name: str | None = None) -> tuple[Variable, Variable]:
        """`(w, v)`: the eigenvalues of each symmetric matrix in rising order, and its eigenvectors as columns.

        As in NumPy, only the lower triangle is read, or with "U" the upper, so the other has gradient 0.
        Each vector's largest element is positive: the first, of those within 1% of the largest.
        A matrix that is not finite gives NaN.

        An eigenvalue that does not repeat has derivatives of every order, and so has its vector, even if
        others repeat. Pick them out before any matrix product, loop or branch, which uses all that it is
        given: `x @ v[:, -1]`, not `(x @ v)[:, -1]`.

        The gradient of a repeated value is finite, and is the true one for a function that treats the
        equal values alike. Its higher derivatives, and any through its vector, are NaN or infinite. They
        lose their accuracy as a value that is used comes within rounding of another."""
    def expm(self, a: Operand, *, name: str | None = None) -> Variable:
        """The exponential of each square matrix, computed in float64. A matrix that is not finite gives NaN."""
    def inv(self, a: Operand, *, name: str | None = None) -> Variable:
        """The inverse of each matrix, or NaN for one that is not finite.

        A singular matrix is an error when the graph runs. As in NumPy, that means a pivot of exactly 0:
        a matrix that is singular only to within rounding gives huge numbers."""
    def lstsq(self, a: Operand, b: Operand, rcond: float | None = None, *, name: str | None = None) -> tuple[Variable, Variable, Variable, Variable]:
        """`(x, residuals, rank, s)`: the shortest `x` that minimises the norm of `a @ x - b`, with `b` as for `solve`.

        `residuals` is the squared error of each column. Unlike NumPy's it is never left empty, since a
        shape cannot depend on the rank. Singular values `s` of at most `rcond` times the largest count
        as 0: by default that is float64's precision times the longer side, and -1 is the precision alone.
        A matrix that is not finite gives NaN and rank 0.

        Below full rank, the derivative holds for changes of `a` that keep the rank. Where `rcond` drops
        a singular value that is more than rounding, the gradient for `a` is NaN."""
    def lu(self, a: Operand, *, name: str | None = None) -> tuple[Variable, Variable, Variable]:
        """`(p, lower, upper)`, whose product is `a`, as in SciPy. `p` permutes the rows, and `lower` has a unit diagonal.

        A matrix that is not finite gives NaN. The derivative holds `p` fixed, and running it is an error
        if `upper` has a 0 on its diagonal."""
    def norm(self, x: Operand, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """The norm of the vectors along one axis, or of the matrices along two, as in NumPy.

        By default it is the Euclidean norm of all elements. For vectors `ord` is any number; for matrices
        it is "fro", "nuc", 1, -1, 2, -2, inf or -inf. At a vector or matrix of zeros, the derivatives of
        every order are 0. A vector's element that is 0 has slope 0, and ties for the largest or smallest
        share the gradient. "nuc", 2 and -2 of a matrix are differentiated as the singular values of `svd` are."""
    def pinv(self, a: Operand, rcond: float | None = None, *, name: str | None = None) -> Variable:
        """The pseudo-inverse of each matrix, or NaN for one that is not finite.

        Singular values of at most `rcond` times the largest count as 0. As in SciPy, that is by default the precision of
        the dtype, or of float32 if that is finer, times the longer side. The derivative is as for `lstsq`."""
    def qr(self, a: Operand, mode: str = "reduced", *, name: str | None = None) -> Any:
        """`(q, r)`, whose product is `a`: `q` has orthonormal columns and `r` is upper triangular, with NumPy's signs.

        `mode` is "reduced", "complete" for a square `q`, or "r" for `r` alone. A matrix that is not finite
        gives NaN. The derivative holds the signs on the diagonal of `r` fixed; they jump at some matrices,
        triangular ones among them. Running it is an error if that diagonal has a 0."""
    def slogdet(self, a: Operand, *, name: str | None = None) -> tuple[Variable, Variable]:
        """`(sign, logabsdet)`: the determinant's sign, and the logarithm of its size. Both are NaN if `a` is not finite.

        A singular matrix gives 0 and -inf, and running the gradient there is an error."""
    def solve(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """The `y` for which `a @ y` is `b`. `b` is one vector, or matrices whose batch broadcasts with that of `a`.

        Matrices that are singular or not finite are treated as by `inv`."""
    def sqrtm(self, a: Operand, *, name: str | None = None) -> Variable:
        """The positive square root of each symmetric matrix. A matrix that is not finite gives NaN.

        Running it on one that is not symmetric, or has a negative eigenvalue, beyond rounding, is an `IndexRangeError`.
        It has derivatives of every order, also where eigenvalues repeat, unless one is 0. The gradient is symmetric."""
    def svd(self, a: Operand, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False, *, name: str | None = None) -> Any:
        """`(u, s, vh)` as in NumPy, or without `compute_uv` the singular values `s` alone, in falling order.

        With `hermitian`, only the lower triangle is read. The columns of `u` that have a singular value
        are signed as by `eigh`. A matrix that is not finite gives NaN.

        A singular value that neither repeats nor is 0 has derivatives of every order, and so have its
        vectors, whatever the others are. Pick them out as for `eigh`. If `full_matrices` adds just one
        vector, that has them at full rank. If it adds more, each uses all the vectors on its side.

        The gradient of `s` alone is always finite: `u @ diag(ds) @ vh`. A value's higher derivatives, and
        any through its vectors, are NaN or infinite where it repeats, and can be where it is 0 if the
        matrix is not square. They lose their accuracy within rounding of such a matrix."""
    def trace(self, x: Operand, offset: int = 0, axis1: int = -2, axis2: int = -1, *, name: str | None = None) -> Variable:
        """The sum of `diagonal`, with its arguments. Integers and bool are summed in 64 bits."""
    def triangular_solve(self, a: Operand, b: Operand, *, lower: bool = False, trans: bool = False, unit_diagonal: bool = False, name: str | None = None) -> Variable:
        """`solve` with the upper triangle of `a`, or the `lower`. The rest of `a` is not read, and has gradient 0.

        `trans` solves with the triangle's transpose, and `unit_diagonal` takes the diagonal to be ones.
        A 0 on the diagonal is an error when the graph runs."""
    def tril(self, x: Operand, k: Size = 0, *, name: str | None = None) -> Variable:
        """Each matrix with zeros above its diagonal `k`. The main diagonal is 0, and those above it are positive."""
    def triu(self, x: Operand, k: Size = 0, *, name: str | None = None) -> Variable:
        """Each matrix with zeros below its diagonal `k`. The main diagonal is 0, and those above it are positive."""

class ImageOps(Namespace):
    def adjust_contrast(self, x: Operand, factor: Operand, axis: int = -3, *, name: str | None = None) -> Variable:
        """`mean + factor * (x - mean)`, with one mean for each channel of each image. The result is not clipped.

        An image is the last three axes of `x`, of which `axis` holds the channels. `factor` broadcasts to `x`."""
    def adjust_hue(self, x: Operand, delta: Operand, axis: int = -3, *, name: str | None = None) -> Variable:
        """RGB along `axis`, with `delta` turns added to each hue. `delta` broadcasts to one channel of `x`.

        A grey pixel passes through, and so does its gradient. Other ties are as in `rgb_to_hsv`."""
    def adjust_saturation(self, x: Operand, factor: Operand, axis: int = -3, *, name: str | None = None) -> Variable:
        """RGB along `axis`, with each HSV saturation multiplied by `factor` and kept from 0 to 1.

        `factor` broadcasts to one channel of `x`. Ties are as in `rgb_to_hsv`, and exactly at a bound
        the slopes are those of the unclipped formula."""
    def crop_and_resize(self, x: Operand, boxes: Operand, box_indices: Operand, size: Any, mode: str = "bilinear", extrapolation_value: float = 0.0, *, name: str | None = None) -> Variable:
        """Boxes cut from (batch, channels, height, width) and resampled, giving (boxes, channels, *size).

        Each row of `boxes` is (top, left, bottom, right) in the image that `box_indices` names, where 0
        and 1 are the centres of the first and last pixels. The samples run from corner to corner, so a
        reversed box flips its crop; a single sample is at the middle. One outside the image is
        `extrapolation_value`. `mode` is "bilinear" (or "linear") or "nearest". On a pixel's centre, the
        slope in `boxes` is that toward the next pixel, or 0 at the last."""
    def extract_patches(self, x: Operand, kernel_size: Ints, stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1, *, name: str | None = None) -> Variable:
        """The windows that `conv2d` would see in (batch, channels, height, width), each laid along the channel axis.

        The result is (batch, channels * kernel height * kernel width, rows, columns), with the factors
        of its second axis in that order. `padding` adds zeros, and may be "valid" or "same"."""
    def grid_sample(self, x: Operand, grid: Operand, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = False, *, name: str | None = None) -> Variable:
        """PyTorch's `grid_sample`: (batch, channels, height, width) read at the points in `grid`, (batch, ..., 2).

        A point is (x, y), each from -1 to 1 across the image. Any other number of spatial axes works
        alike, the last axis first. `mode` is "nearest", "bilinear" (or "linear") or "bicubic" (or
        "cubic"), and `padding_mode` is "zeros", "border" or "reflection". A NaN point gives NaN. On a
        pixel's centre, the linear slope in `grid` is that toward the next pixel, and it is 0 on an edge
        that "border" or "reflection" acts at."""
    def hsv_to_rgb(self, x: Operand, axis: int = -3, *, name: str | None = None) -> Variable:
        """The inverse of `rgb_to_hsv`. The hue wraps around, and at each sixth of a turn its slope is that from above."""
    def non_max_suppression(self, boxes: Operand, scores: Operand, max_output_size: int | None = None, iou_threshold: float = 0.5, score_threshold: float | None = None, *, name: str | None = None) -> Variable:
        """The indices of the boxes kept, by falling score and then by index. Their number depends on the data.

        Each row of `boxes` holds two opposite corners, such as (top, left, bottom, right). A box is
        dropped if its intersection over union with a kept one is above `iou_threshold`, or if its score
        is NaN or not above `score_threshold`. A box without area overlaps nothing."""
    def random_crop(self, x: Operand, size: Any, *, per_image: bool = False, name: str | None = None) -> Variable:
        """A part of `x` at a uniformly random place. `size` is for its last axes, and one number is a square.

        With `per_image`, each item along the first axis has a place of its own. It crops whether or not
        the graph is training."""
    def resize(self, x: Operand, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None, recompute_scale_factor: bool | None = None, antialias: bool = False, *, name: str | None = None) -> Variable:
        """PyTorch's `interpolate`: (batch, channels, ...) resampled to `size`, or to `floor(old size * scale_factor)`.

        `mode` is "nearest" or "nearest-exact", which take any dtype, or "linear", "cubic" or "area",
        each for any number of spatial axes. "bilinear", "trilinear" and "bicubic" also fix that number.
        "linear" and "cubic" take one of `align_corners`, which keeps the centres of the corner pixels in
        place, and `antialias`, which widens the kernel when shrinking. A pixel whose weight is 0 adds
        nothing, even if it is infinite or NaN."""
    def rgb_to_hsv(self, x: Operand, axis: int = -3, *, name: str | None = None) -> Variable:
        """RGB along `axis` as hue (in turns, from 0 to 1), saturation and value.

        Where two channels tie, the slopes are those on the side of higher hue. Grey has hue 0 and
        black has saturation 0, each with slope 0."""
    def rgb_to_yiq(self, x: Operand, axis: int = -3, *, name: str | None = None) -> Variable:
        """RGB along `axis` as NTSC's YIQ."""
    def rgb_to_yuv(self, x: Operand, axis: int = -3, *, name: str | None = None) -> Variable:
        """RGB along `axis` as YUV, with BT.601's luma."""
    def yiq_to_rgb(self, x: Operand, axis: int = -3, *, name: str | None = None) -> Variable:
        """The inverse of `rgb_to_yiq`. The result is not clipped."""
    def yuv_to_rgb(self, x: Operand, axis: int = -3, *, name: str | None = None) -> Variable:
        """The inverse of `rgb_to_yuv`. The result is not clipped."""

class LossOps(Namespace):
    def absolute_difference(self, prediction: Operand, target: Operand, *, weights: Operand | None = None, reduction: str = "mean", name: str | None = None) -> Variable:
        """`abs(prediction - target)`, with slope 0 at 0. As in PyTorch, "mean" divides by the total weight."""
    def cosine_distance(self, prediction: Operand, target: Operand, *, weights: Operand | None = None, reduction: str = "mean", axis: int = -1, epsilon: float = 1e-08, name: str | None = None) -> Variable:
        """1 minus the cosine of the angle between the vectors along `axis`. They need not have length 1.

        A length below `epsilon` counts as `epsilon`. `weights` has one value for each vector, and as
        in SameDiff, "mean" divides by the number of weights that are not 0."""
    def ctc(self, prediction: Operand, target: Operand, *, weights: Operand | None = None, reduction: str = "mean", input_lengths: Operand | None = None, target_lengths: Operand | None = None, blank: int = 0, zero_infinity: bool = False, name: str | None = None) -> Variable:
        """Minus the log-probability of all paths that spell `target` once repeats are merged and blanks dropped.

        `prediction` holds log-probabilities, (time, batch, classes), and `target` is (batch, length).
        What lies beyond a sample's `input_lengths` or `target_lengths` is ignored. A label that is
        `blank` is an `IndexRangeError`. As in PyTorch, "mean" divides each sample's loss by its
        target's length and then averages over the batch. `weights` has one value for each sample.

        A target that no path spells gives inf, or 0 with `zero_infinity`, and a gradient of 0. The
        gradient is the true one in `prediction`; PyTorch's agrees with it only behind a `log_softmax`."""
    def hinge(self, prediction: Operand, target: Operand, *, weights: Operand | None = None, reduction: str = "mean", name: str | None = None) -> Variable:
        """`max(0, 1 - sign * prediction)`, where `sign` is 1 for a target of 1, and -1 for a target of 0 or -1.

        Its slope at the margin is 0. As in SameDiff, "mean" divides by the number of weights that are not 0."""
    def huber(self, prediction: Operand, target: Operand, *, weights: Operand | None = None, reduction: str = "mean", delta: float = 1.0, name: str | None = None) -> Variable:
        """Half the squared error up to an error of `delta`, and `delta * (abs(error) - delta / 2)` from there on.

        As in PyTorch, "mean" divides by the number of elements, whatever the weights."""
    def kl_divergence(self, prediction: Operand, target: Operand, *, weights: Operand | None = None, reduction: str = "mean", log_target: bool = False, name: str | None = None) -> Variable:
        """`target * (log(target) - prediction)`, where `prediction` holds log-probabilities, as in PyTorch.

        With `log_target`, so does `target`. "mean" divides by the number of elements, and "batchmean"
        by the size of axis 0, which gives the mean divergence of a batch. Where the target's
        probability is 0, the loss and its gradients are 0."""
    def l2(self, prediction: Operand, target: Operand | None = None, *, weights: Operand | None = None, reduction: str = "mean", name: str | None = None) -> Variable:
        """`(prediction - target) ** 2 / 2`, with a target of 0 by default. "mean" divides by the number of elements.

        The weight penalty of SameDiff and TensorFlow is `l2(w, reduction="sum")`."""
    def log_loss(self, prediction: Operand, target: Operand, *, weights: Operand | None = None, reduction: str = "mean", name: str | None = None) -> Variable:
        """The binary cross-entropy of probabilities against probabilities of the same shape.

        As in PyTorch, each logarithm stops at -100; there its slope is 0. A prediction outside 0 to 1
        gives NaN. `weights` broadcast to that shape, and "mean" divides by the number of elements."""
    def log_poisson(self, prediction: Operand, target: Operand, *, weights: Operand | None = None, reduction: str = "mean", log_input: bool = True, full: bool = False, epsilon: float = 1e-08, name: str | None = None) -> Variable:
        """`rate - target * log(rate)`: minus the Poisson log-likelihood of the counts `target`, as in PyTorch.

        `prediction` is the log of the rate. Without `log_input` it is the rate, and `epsilon` is added
        inside the logarithm. `full` adds Stirling's approximation of `log(target!)` where `target`
        exceeds 1. "mean" divides by the number of elements."""
    def mean_pairwise_squared_error(self, prediction: Operand, target: Operand, *, weights: Operand | None = None, reduction: str = "mean", name: str | None = None) -> Variable:
        """For each sample on axis 0, the mean of `(error[i] - error[j]) ** 2` over all pairs of its elements.

        A sample of one element gives 0. `weights` has one value for each sample, and as in SameDiff,
        "mean" divides by the number of weights that are not 0."""
    def mean_squared_error(self, prediction: Operand, target: Operand, *, weights: Operand | None = None, reduction: str = "mean", name: str | None = None) -> Variable:
        """`(prediction - target) ** 2`, of equal shapes. As in PyTorch, "mean" divides by the total weight."""
    def sigmoid_cross_entropy(self, prediction: Operand, target: Operand, *, weights: Operand | None = None, reduction: str = "mean", name: str | None = None) -> Variable:
        """The binary cross-entropy of logits against probabilities of the same shape.

        `weights` broadcast to that shape, and "mean" divides by the number of elements."""
    def softmax_cross_entropy(self, prediction: Operand, target: Operand, *, weights: Operand | None = None, reduction: str = "mean", label_smoothing: float = 0.0, axis: int | None = None, name: str | None = None) -> Variable:
        """The cross-entropy of logits against probabilities of the same shape, as in PyTorch.

        The classes lie along `axis`, by default 1 (0 for a vector). `weights` has one value for each
        class. A class whose probability or weight is 0 adds nothing, so a target of all zeros is ignored."""
    def sparse_softmax_cross_entropy(self, prediction: Operand, target: Operand, *, weights: Operand | None = None, reduction: str = "mean", ignore_index: int = -100, label_smoothing: float = 0.0, axis: int | None = None, name: str | None = None) -> Variable:
        """The cross-entropy of logits against class numbers, as in PyTorch.

        `target` has the shape of `prediction` without `axis`, the classes. By default that is axis 1
        or the last, whichever fits. `weights` has one value for each class, and "mean" divides by the
        total weight of the targets. Targets equal to `ignore_index` count for nothing; any other
        outside the classes is an error."""
    def weighted_cross_entropy(self, prediction: Operand, target: Operand, *, weights: Operand | None = None, reduction: str = "mean", pos_weight: Operand | None = None, name: str | None = None) -> Variable:
        """`sigmoid_cross_entropy`, with the term of the positive class multiplied by `pos_weight`.

        `pos_weight` is what SameDiff's op calls its weights. It and `weights` broadcast to the shape of
        `prediction`, and "mean" divides by the number of elements."""

class RnnOps(Namespace):
    def gru(self, x: Operand, w_ih: Operand, w_hh: Operand, b_ih: Operand | None = None, b_hh: Operand | None = None, h0: Operand | None = None, *, lengths: Operand | None = None, reverse: bool = False, name: str | None = None) -> tuple[Variable, Variable]:
        """A gated recurrent unit over `x`, which is (time, batch, features). Returns `(y, h)`.

        `w_ih` is (3 * hidden, features) and `w_hh` is (3 * hidden, hidden). As in PyTorch, the gates are
        reset, update and new, and the reset gate scales the state after its product and `b_hh`.
        `h0`, `lengths` and `reverse` are as for `lstm`."""
    def gru_cell(self, x: Operand, w_ih: Operand, w_hh: Operand, b_ih: Operand | None = None, b_hh: Operand | None = None, h0: Operand | None = None, *, name: str | None = None) -> Variable:
        """One step of `gru`, on an `x` of (batch, features). Returns the new `h`."""
    def lstm(self, x: Operand, w_ih: Operand, w_hh: Operand, bias: Operand | None = None, h0: Operand | None = None, c0: Operand | None = None, *, lengths: Operand | None = None, reverse: bool = False, name: str | None = None) -> tuple[Variable, Variable, Variable]:
        """A long short-term memory layer over `x`, which is (time, batch, features). Returns `(y, h, c)`.

        `w_ih` is (4 * hidden, features) and `w_hh` is (4 * hidden, hidden), with the gates in PyTorch's
        order: input, forget, cell, output. `bias` is the sum of PyTorch's two. The states start as `h0`
        and `c0`, each (batch, hidden), or as zeros. `y` holds `h` after every step.

        `lengths` gives each sequence's number of steps, from 0 to the time dim; any other is an error.
        What lies beyond is never read, even if it is NaN: `y` is 0 there, and the states returned are
        those after the last real step. `reverse` runs each sequence from its own end to its start, and
        each `y` stays at its input's place."""
    def lstm_cell(self, x: Operand, w_ih: Operand, w_hh: Operand, bias: Operand | None = None, h0: Operand | None = None, c0: Operand | None = None, *, name: str | None = None) -> tuple[Variable, Variable]:
        """One step of `lstm`, on an `x` of (batch, features). Returns the new `(h, c)`."""
    def rnn(self, x: Operand, w_ih: Operand, w_hh: Operand, bias: Operand | None = None, h0: Operand | None = None, *, lengths: Operand | None = None, reverse: bool = False, nonlinearity: str = "tanh", name: str | None = None) -> tuple[Variable, Variable]:
        """An Elman layer over `x`, which is (time, batch, features). Returns `(y, h)`.

        Each step makes `h` the "tanh" or "relu" of `x @ w_ih.T + h @ w_hh.T + bias`; the slope of "relu"
        at 0 is 0. `h0`, `lengths` and `reverse` are as for `lstm`."""
    def rnn_cell(self, x: Operand, w_ih: Operand, w_hh: Operand, bias: Operand | None = None, h0: Operand | None = None, *, nonlinearity: str = "tanh", name: str | None = None) -> Variable:
        """One step of `rnn`, on an `x` of (batch, features). Returns the new `h`."""
    def sru(self, x: Operand, w_ih: Operand, bias: Operand | None = None, w_skip: Operand | None = None, c0: Operand | None = None, *, lengths: Operand | None = None, reverse: bool = False, name: str | None = None) -> tuple[Variable, Variable]:
        """A simple recurrent unit over `x`, which is (time, batch, features). Returns `(y, c)`.

        `w_ih` is (3 * hidden, features), and gives a candidate `u` and the sigmoid gates `f` and `r`;
        `bias` is (2 * hidden,), for the gates alone. Each step makes `c = f * c + (1 - f) * u` and
        `y = r * tanh(c) + (1 - r) * x`, so the loop holds no matrix product. Where hidden differs from
        features, give a `w_skip` of (hidden, features), which projects that last `x`.
        `c0`, `lengths` and `reverse` are as for `lstm`."""
    def sru_cell(self, x: Operand, w_ih: Operand, bias: Operand | None = None, w_skip: Operand | None = None, c0: Operand | None = None, *, name: str | None = None) -> tuple[Variable, Variable]:
        """One step of `sru`, on an `x` of (batch, features). Returns the output and the new state, `(y, c)`."""
    def stacked(self, kind: str, x: Operand, weights: Sequence[Sequence[Operand | None]], h0: Operand | None = None, c0: Operand | None = None, *, bidirectional: bool = False, dropout: float = 0.0, lengths: Operand | None = None, nonlinearity: str | None = None, name: str | None = None) -> tuple[Variable, ...]:
        """Layers of one `kind` ("lstm", "gru", "rnn" or "sru"), each reading the output of the one before.

        `weights` holds a tuple for each layer: that op's arguments between `x` and its states, such as
        `(w_ih, w_hh, bias)`. If `bidirectional`, it holds two for each, forward then backward, and their
        outputs are joined on the last axis. Returns the last layer's `y` and then the op's final states.
        As in PyTorch, those and `h0` and `c0` are (layers * directions, batch, hidden), and `dropout`
        applies between layers in a training step. `nonlinearity` is for "rnn" alone."""

class CnnOps(Namespace):
    def adaptive_avg_pool1d(self, x: Operand, output_size: Any, *, name: str | None = None) -> Variable:
        """PyTorch's `adaptive_avg_pool1d`: means over windows that give `output_size`.

        `x` is (batch, channels, ...). A `None` in `output_size` keeps that axis as it is."""
    def adaptive_avg_pool2d(self, x: Operand, output_size: Any, *, name: str | None = None) -> Variable:
        """PyTorch's `adaptive_avg_pool2d`: means over windows that give `output_size`.

        `x` is (batch, channels, ...). A `None` in `output_size` keeps that axis as it is."""
    def adaptive_avg_pool3d(self, x: Operand, output_size: Any, *, name: str | None = None) -> Variable:
        """PyTorch's `adaptive_avg_pool3d`: means over windows that give `output_size`.

        `x` is (batch, channels, ...). A `None` in `output_size` keeps that axis as it is."""
    def avg_pool1d(self, x: Operand, kernel_size: Ints, stride: Ints | None = None, padding: Ints | str = 0, ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None, *, dilation: Ints = 1, name: str | None = None) -> Variable:
        """PyTorch's `avg_pool1d`: the mean of each window of (batch, channels, ...).

        `stride` defaults to `kernel_size`. `padding` may be "valid", or "same" for `ceil(size / stride)`
        outputs. Its zeros count toward the mean unless `count_include_pad` is false; what a `ceil_mode`
        window covers beyond them never does. `divisor_override` divides each sum in place of the count."""
    def avg_pool2d(self, x: Operand, kernel_size: Ints, stride: Ints | None = None, padding: Ints | str = 0, ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None, *, dilation: Ints = 1, name: str | None = None) -> Variable:
        """PyTorch's `avg_pool2d`: the mean of each window of (batch, channels, ...).

        `stride` defaults to `kernel_size`. `padding` may be "valid", or "same" for `ceil(size / stride)`
        outputs. Its zeros count toward the mean unless `count_include_pad` is false; what a `ceil_mode`
        window covers beyond them never does. `divisor_override` divides each sum in place of the count."""
    def avg_pool3d(self, x: Operand, kernel_size: Ints, stride: Ints | None = None, padding: Ints | str = 0, ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None, *, dilation: Ints = 1, name: str | None = None) -> Variable:
        """PyTorch's `avg_pool3d`: the mean of each window of (batch, channels, ...).

        `stride` defaults to `kernel_size`. `padding` may be "valid", or "same" for `ceil(size / stride)`
        outputs. Its zeros count toward the mean unless `count_include_pad` is false; what a `ceil_mode`
        window covers beyond them never does. `divisor_override` divides each sum in place of the count."""
    def batch_to_space(self, x: Operand, block_size: Ints, crops: Any = 0, *, name: str | None = None) -> Variable:
        """The inverse of `space_to_batch`. `crops` has the form of its `padding`, and is cut off at the end."""
    def col2im(self, x: Operand, output_size: Any, kernel_size: Ints, dilation: Ints = 1, padding: Ints | str = 0, stride: Ints = 1, *, name: str | None = None) -> Variable:
        """PyTorch's `fold`, the adjoint of `im2col`: each column is added at its window in an image of `output_size`."""
    def conv1d(self, x: Operand, weight: Operand, bias: Operand | None = None, stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1, groups: int = 1, *, name: str | None = None) -> Variable:
        """PyTorch's `conv1d`: `x` is (batch, in, ...) and `weight` is (out, in / groups, ...).

        `padding` may be "valid", or "same" for `ceil(size / stride)` outputs."""
    def conv2d(self, x: Operand, weight: Operand, bias: Operand | None = None, stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1, groups: int = 1, *, name: str | None = None) -> Variable:
        """PyTorch's `conv2d`: `x` is (batch, in, ...) and `weight` is (out, in / groups, ...).

        `padding` may be "valid", or "same" for `ceil(size / stride)` outputs."""
    def conv3d(self, x: Operand, weight: Operand, bias: Operand | None = None, stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1, groups: int = 1, *, name: str | None = None) -> Variable:
        """PyTorch's `conv3d`: `x` is (batch, in, ...) and `weight` is (out, in / groups, ...).

        `padding` may be "valid", or "same" for `ceil(size / stride)` outputs."""
    def deconv1d(self, x: Operand, weight: Operand, bias: Operand | None = None, stride: Ints = 1, padding: Ints | str = 0, output_padding: Ints = 0, groups: int = 1, dilation: Ints = 1, *, name: str | None = None) -> Variable:
        """PyTorch's `conv_transpose1d`: `x` is (batch, in, ...), `weight` (in, out / groups, ...).

        `padding` may be "valid", or "same" for `size * stride` outputs."""
    def deconv2d(self, x: Operand, weight: Operand, bias: Operand | None = None, stride: Ints = 1, padding: Ints | str = 0, output_padding: Ints = 0, groups: int = 1, dilation: Ints = 1, *, name: str | None = None) -> Variable:
        """PyTorch's `conv_transpose2d`: `x` is (batch, in, ...), `weight` (in, out / groups, ...).

        `padding` may be "valid", or "same" for `size * stride` outputs."""
    def deconv3d(self, x: Operand, weight: Operand, bias: Operand | None = None, stride: Ints = 1, padding: Ints | str = 0, output_padding: Ints = 0, groups: int = 1, dilation: Ints = 1, *, name: str | None = None) -> Variable:
        """PyTorch's `conv_transpose3d`: `x` is (batch, in, ...), `weight` (in, out / groups, ...).

        `padding` may be "valid", or "same" for `size * stride` outputs."""
    def depth_to_space(self, x: Operand, block_size: Ints, mode: str = "CRD", *, name: str | None = None) -> Variable:
        """The inverse of `space_to_depth`. With `mode="CRD"` it is PyTorch's `pixel_shuffle`."""
    def depthwise_conv2d(self, x: Operand, weight: Operand, bias: Operand | None = None, stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1, *, name: str | None = None) -> Variable:
        """`conv2d` with one group for each channel of `x`: `weight` is (channels * multiplier, 1, height, width)."""
    def dilation2d(self, x: Operand, weight: Operand, stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1, *, name: str | None = None) -> Variable:
        """Grey-scale dilation: the largest of `window + weight`, for each window and channel.

        `x` is (batch, channels, height, width) and `weight` is (channels, kernel height, kernel width).
        Padding never wins, and the first of tied values gets the whole gradient."""
    def im2col(self, x: Operand, kernel_size: Ints, dilation: Ints = 1, padding: Ints | str = 0, stride: Ints = 1, *, name: str | None = None) -> Variable:
        """PyTorch's `unfold`: each window of an image as a column, giving (batch, channels * kernel area, windows)."""
    def local_response_norm(self, x: Operand, size: int, alpha: float = 0.0001, beta: float = 0.75, k: float = 1.0, *, name: str | None = None) -> Variable:
        """`x / (k + alpha * m) ** beta`, where `m` is the mean square over `size` neighbouring channels, as in PyTorch.

        `x` is (batch, channels, ...). Channels past either end count as 0, and an even `size` reaches
        one further back than forward."""
    def max_pool1d(self, x: Operand, kernel_size: Ints, stride: Ints | None = None, padding: Ints | str = 0, dilation: Ints = 1, ceil_mode: bool = False, return_indices: bool = False, *, name: str | None = None) -> Any:
        """PyTorch's `max_pool1d`: the largest value in each window of (batch, channels, ...).

        `stride` defaults to `kernel_size`. `padding` may be "valid", or "same" for `ceil(size / stride)`
        outputs. The first of tied values, or the first NaN, gets the whole gradient. With
        `return_indices` the result is `(y, indices)`, where each index is that value's place in the
        flattened spatial axes. A dilated window that meets only padding gives -inf and the index -1."""
    def max_pool2d(self, x: Operand, kernel_size: Ints, stride: Ints | None = None, padding: Ints | str = 0, dilation: Ints = 1, ceil_mode: bool = False, return_indices: bool = False, *, name: str | None = None) -> Any:
        """PyTorch's `max_pool2d`: the largest value in each window of (batch, channels, ...).

        `stride` defaults to `kernel_size`. `padding` may be "valid", or "same" for `ceil(size / stride)`
        outputs. The first of tied values, or the first NaN, gets the whole gradient. With
        `return_indices` the result is `(y, indices)`, where each index is that value's place in the
        flattened spatial axes. A dilated window that meets only padding gives -inf and the index -1."""
    def max_pool3d(self, x: Operand, kernel_size: Ints, stride: Ints | None = None, padding: Ints | str = 0, dilation: Ints = 1, ceil_mode: bool = False, return_indices: bool = False, *, name: str | None = None) -> Any:
        """PyTorch's `max_pool3d`: the largest value in each window of (batch, channels, ...).

        `stride` defaults to `kernel_size`. `padding` may be "valid", or "same" for `ceil(size / stride)`
        outputs. The first of tied values, or the first NaN, gets the whole gradient. With
        `return_indices` the result is `(y, indices)`, where each index is that value's place in the
        flattened spatial axes. A dilated window that meets only padding gives -inf and the index -1."""
    def separable_conv2d(self, x: Operand, depthwise_weight: Operand, pointwise_weight: Operand, bias: Operand | None = None, stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1, *, name: str | None = None) -> Variable:
        """`depthwise_conv2d`, then a `conv2d` with `pointwise_weight`, (out, channels * multiplier, 1, 1), and `bias`."""
    def space_to_batch(self, x: Operand, block_size: Ints, padding: Any = 0, *, name: str | None = None) -> Variable:
        """(batch, channels, ...) taken apart into one smaller image for each place in a block.

        The new batch runs through (place in the block, batch). Zeros are added first: `padding` is one
        width, or holds a width or a (before, after) pair for each spatial axis."""
    def space_to_depth(self, x: Operand, block_size: Ints, mode: str = "CRD", *, name: str | None = None) -> Variable:
        """Each block of (batch, channels, height, width) moved into the channels of one pixel.

        With `mode="CRD"` the new channels run through (channel, row, column), as in PyTorch's
        `pixel_unshuffle`. With "DCR" they run through (row, column, channel), as in ONNX and SameDiff."""
    def upsample1d(self, x: Operand, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None, *, name: str | None = None) -> Variable:
        """PyTorch's `upsample` in 1-D: `sd.image.resize` of an `x` that may lack the batch axis.

        To repeat each pixel twice along each axis, write `scale_factor=2`."""
    def upsample2d(self, x: Operand, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None, *, name: str | None = None) -> Variable:
        """PyTorch's `upsample` in 2-D: `sd.image.resize` of an `x` that may lack the batch axis.

        To repeat each pixel twice along each axis, write `scale_factor=2`."""
    def upsample3d(self, x: Operand, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None, *, name: str | None = None) -> Variable:
        """PyTorch's `upsample` in 3-D: `sd.image.resize` of an `x` that may lack the batch axis.

        To repeat each pixel twice along each axis, write `scale_factor=2`."""

class NnOps(Namespace):
    def batch_norm(self, x: Operand, mean: Operand | None, variance: Operand | None, gamma: Operand | None = None, beta: Operand | None = None, epsilon: float = 1e-05, axis: Ints = 1, *, training: bool | None = None, momentum: float = 0.1, unbiased: bool = True, name: str | None = None) -> Variable:
        """`gamma * (x - mean) / sqrt(variance + epsilon) + beta`, for each channel on `axis` (or axes).

        With `training=False` the given statistics are used, and all five inputs have gradients. With
        `True` the batch's are used: `mean` and `variance` are then `None`, or states that a training
        step moves toward the batch's mean and unbiased variance by the share `momentum`. `None`
        follows `sd.training` if they are states, and otherwise means `False`. With `unbiased=False`
        the running variance follows the biased one, as in ONNX."""
    def bias_add(self, x: Operand, bias: Operand, axis: int = 1, *, name: str | None = None) -> Variable:
        """`x` plus `bias`, which has one value for each channel on `axis`."""
    def celu(self, x: Operand, alpha: float = 1.0, *, name: str | None = None) -> Variable:
        """`x` where it is positive, else `alpha * (exp(x / alpha) - 1)`."""
    def dot_product_attention(self, q: Operand, k: Operand, v: Operand, mask: Operand | None = None, *, is_causal: bool = False, scale: float | None = None, dropout_p: float = 0.0, name: str | None = None) -> Variable:
        """`softmax(scale * q @ k.mT) @ v`, where `scale` is `1 / sqrt(features)` by default.

        `q` is (..., queries, features), `k` is (..., keys, features) and `v` is (..., keys, values).
        `mask` broadcasts to (..., queries, keys). A boolean or integer mask is true where a query may
        attend, and a float mask is added to the scores. `is_causal` also hides from query `i` the keys
        after key `i`. A query with every key hidden gives 0, and adds nothing to any gradient.
        While `sd.training`, each of the softmax's weights is dropped with probability `dropout_p`."""
    def dropout(self, x: Operand, p: float = 0.5, *, training: bool | None = None, name: str | None = None) -> Variable:
        """`x` with each element zeroed with probability `p`, and the others scaled by `1 / (1 - p)`.

        When not training it is `x`. `training=None` follows `sd.training`."""
    def elu(self, x: Operand, alpha: float = 1.0, *, name: str | None = None) -> Variable:
        """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    def embedding(self, indices: Operand, weight: Operand, padding_idx: int | None = None, max_norm: float | None = None, norm_type: float = 2.0, *, name: str | None = None) -> Variable:
        """The rows of the matrix `weight` at `indices`, each of which is from 0 to the last row.

        The row `padding_idx` is read like any other, but gets no gradient. A row whose norm of order `norm_type` is above
        `max_norm` is scaled down to that. As in PyTorch, the gradient is that at the scaled row, and a step that trains
        `weight` stores the row so before it updates it."""
    def gelu(self, x: Operand, approximate: str = "none", *, name: str | None = None) -> Variable:
        """`x` times the standard normal distribution function of `x`.

        With `approximate="tanh"`, it is `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))`."""
    def glu(self, x: Operand, axis: int = -1, *, name: str | None = None) -> Variable:
        """The first half of `x` along `axis`, times the sigmoid of the second half."""
    def group_norm(self, x: Operand, num_groups: int, gamma: Operand | None = None, beta: Operand | None = None, epsilon: float = 1e-05, *, name: str | None = None) -> Variable:
        """`layer_norm` of each of `num_groups` runs of channels in each sample of `x`, which is (batch, channels, ...).

        `gamma` and `beta` have one value for each channel."""
    def hard_sigmoid(self, x: Operand, *, name: str | None = None) -> Variable:
        """`x / 6 + 1 / 2`, kept within 0 and 1. Its slope at -3 and at 3 is 0."""
    def hard_swish(self, x: Operand, *, name: str | None = None) -> Variable:
        """`x * hard_sigmoid(x)`. Its slope is 0 at -3, and 1 at 3."""
    def hard_tanh(self, x: Operand, min_val: float = -1.0, max_val: float = 1.0, *, name: str | None = None) -> Variable:
        """`x` kept within `min_val` and `max_val`. Its slope at either is 0."""
    def instance_norm(self, x: Operand, gamma: Operand | None = None, beta: Operand | None = None, epsilon: float = 1e-05, *, mean: Operand | None = None, variance: Operand | None = None, momentum: float = 0.1, name: str | None = None) -> Variable:
        """`layer_norm` of each channel in each sample of `x`, which is (batch, channels, length, ...).

        `gamma` and `beta` have one value for each channel, and so have `mean` and `variance`, which take the place of each
        sample's own if they are given. If they are states, they do so only outside training, and a step moves them
        by the share `momentum` toward the samples' average mean and unbiased variance."""
    def layer_norm(self, x: Operand, gamma: Operand | None = None, beta: Operand | None = None, epsilon: float = 1e-05, axis: Ints = -1, *, name: str | None = None) -> Variable:
        """`gamma * (x - mean) / sqrt(variance + epsilon) + beta`, with the mean and biased variance over `axis` (or axes).

        `gamma` and `beta` have the sizes of those axes, in the order that they have in `x`."""
    def leaky_relu(self, x: Operand, negative_slope: float = 0.01, *, name: str | None = None) -> Variable:
        """`x` where it is positive, else `negative_slope * x`."""
    def linear(self, x: Operand, weight: Operand, bias: Operand | None = None, *, name: str | None = None) -> Variable:
        """`x @ weight.T + bias`. As in PyTorch, `weight` is (out, in)."""
    def log_sigmoid(self, x: Operand, *, name: str | None = None) -> Variable:
        """`log(sigmoid(x))`, accurate for large `x` of either sign."""
    def log_softmax(self, x: Operand, axis: int = -1, *, name: str | None = None) -> Variable:
        """`log(softmax(x))`, without overflow or underflow."""
    def mish(self, x: Operand, *, name: str | None = None) -> Variable:
        """`x * tanh(softplus(x))`."""
    def multi_head_attention(self, q: Operand, k: Operand, v: Operand, num_heads: int, w_q: Operand, w_k: Operand, w_v: Operand, w_o: Operand, b_q: Operand | None = None, b_k: Operand | None = None, b_v: Operand | None = None, b_o: Operand | None = None, *, mask: Operand | None = None, is_causal: bool = False, scale: float | None = None, dropout_p: float = 0.0, name: str | None = None) -> Variable:
        """`dot_product_attention` of `num_heads` slices of projections of `q`, `k` and `v`, joined and projected by `w_o`.

        `q`, `k` and `v` are (..., length, features), and each weight is (out, in), as for `linear`.
        `mask` is (queries, keys), or has all the axes of (..., heads, queries, keys), any of them of
        size 1. It is true where a query may attend, the opposite of `torch.nn.MultiheadAttention`'s."""
    def prelu(self, x: Operand, weight: Operand, *, name: str | None = None) -> Variable:
        """`x` where it is positive, else `weight * x`. `weight` has one value, or one for each channel on axis 1."""
    def relu(self, x: Operand, *, name: str | None = None) -> Variable:
        """`max(x, 0)`. Its slope at 0 is 0."""
    def relu6(self, x: Operand, *, name: str | None = None) -> Variable:
        """`min(max(x, 0), 6)`. Its slope at 0 and at 6 is 0."""
    def rms_norm(self, x: Operand, gamma: Operand | None = None, epsilon: float | None = None, axis: Ints = -1, *, name: str | None = None) -> Variable:
        """`gamma * x / sqrt(mean(x ** 2) + epsilon)`, with the mean over `axis` (or axes), whose sizes `gamma` has.

        As in PyTorch, `epsilon` is by default the machine epsilon of float64 for that dtype, and else of float32."""
    def selu(self, x: Operand, *, name: str | None = None) -> Variable:
        """`1.0507 * elu(x, 1.6733)`, which keeps a mean of 0 and a variance of 1. At 0 it has the slope from the left."""
    def sigmoid(self, x: Operand, *, name: str | None = None) -> Variable:
        """`1 / (1 + exp(-x))`."""
    def silu(self, x: Operand, *, name: str | None = None) -> Variable:
        """`x * sigmoid(x)`, also called swish."""
    def softmax(self, x: Operand, axis: int = -1, *, name: str | None = None) -> Variable:
        """`exp(x)`, scaled to sum to 1 along `axis`."""
    def softplus(self, x: Operand, beta: float = 1.0, threshold: float = 20.0, *, name: str | None = None) -> Variable:
        """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` exceeds `threshold`."""
    def softsign(self, x: Operand, *, name: str | None = None) -> Variable:
        """`x / (1 + abs(x))`. At 0 its second derivative jumps, and is given as 0."""
    def tanh(self, x: Operand, *, name: str | None = None) -> Variable:
        """The hyperbolic tangent."""

class MathOps(Namespace):
    def abs(self, x: Operand, *, name: str | None = None) -> Variable:
        """The absolute value. Its slope at 0 is 0."""
    def acos(self, x: Operand, *, name: str | None = None) -> Variable:
        """The inverse cosine, from 0 to pi."""
    def acosh(self, x: Operand, *, name: str | None = None) -> Variable:
        """The inverse hyperbolic cosine."""
    def add(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a + b`."""
    def asin(self, x: Operand, *, name: str | None = None) -> Variable:
        """The inverse sine, from -pi/2 to pi/2."""
    def asinh(self, x: Operand, *, name: str | None = None) -> Variable:
        """The inverse hyperbolic sine."""
    def atan(self, x: Operand, *, name: str | None = None) -> Variable:
        """The inverse tangent, from -pi/2 to pi/2."""
    def atan2(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """The angle of the point (`b`, `a`), from -pi to pi. At the origin the gradients are 0."""
    def atanh(self, x: Operand, *, name: str | None = None) -> Variable:
        """The inverse hyperbolic tangent."""
    def ceil(self, x: Operand, *, name: str | None = None) -> Variable:
        """The smallest whole number that is at least `x`."""
    def clip(self, x: Operand, min: Operand | None = None, max: Operand | None = None, *, name: str | None = None) -> Variable:
        """`x` kept within `min` and `max`. Exactly at a bound, the gradient goes to `x`."""
    def clip_by_norm(self, x: Operand, clip_norm: float, axis: Axes = None, *, name: str | None = None) -> Variable:
        """`x`, scaled down where its Euclidean norm over `axis` is above `clip_norm`. Exactly at it, the slope is 1."""
    def cos(self, x: Operand, *, name: str | None = None) -> Variable:
        """The cosine of `x` in radians."""
    def cosh(self, x: Operand, *, name: str | None = None) -> Variable:
        """The hyperbolic cosine."""
    def cosine_distance(self, a: Operand, b: Operand, axis: Axes = -1, keepdims: bool = False, *, epsilon: float = 1e-08, name: str | None = None) -> Variable:
        """`1 - cosine_similarity(a, b, axis, epsilon)`. Like the other distances, it takes the last axis by default."""
    def cosine_similarity(self, a: Operand, b: Operand, axis: Axes = 1, epsilon: float = 1e-08, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """The cosine of the angle between `a` and `b` along `axis`, which is 1 by default, as in PyTorch.

        A norm below `epsilon` counts as `epsilon`, so a vector of zeros gives 0."""
    def count_nonzero(self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """How many elements over `axis` are not zero. NaN is not zero."""
    def digamma(self, x: Operand, *, name: str | None = None) -> Variable:
        """The derivative of `lgamma`. It is -inf at 0, and NaN at the negative integers."""
    def divide(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a / b`. Two integers give float64."""
    def entropy(self, x: Operand, axis: Axes = None, keepdims: bool = False, *, base: float | None = None, name: str | None = None) -> Variable:
        """`-sum(x * log(x))` of probabilities over `axis`, in nats unless the logarithm has another `base`.

        `x` is not normalised first. A probability of 0 adds nothing, and its gradient is 0."""
    def equal(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a == b`."""
    def erf(self, x: Operand, *, name: str | None = None) -> Variable:
        """The error function."""
    def erfc(self, x: Operand, *, name: str | None = None) -> Variable:
        """`1 - erf(x)`, accurate for large `x`."""
    def euclidean_distance(self, a: Operand, b: Operand, axis: Axes = -1, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """`sqrt(sum((a - b) ** 2))` over `axis`, without overflow. Where it is 0, so are the gradients."""
    def exp(self, x: Operand, *, name: str | None = None) -> Variable:
        """e to the power of `x`."""
    def expm1(self, x: Operand, *, name: str | None = None) -> Variable:
        """`exp(x) - 1`, accurate near 0."""
    def floor(self, x: Operand, *, name: str | None = None) -> Variable:
        """The largest whole number that is at most `x`."""
    def floor_divide(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a // b`, rounded toward minus infinity. An integer divided by 0 gives 0."""
    def greater(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a > b`."""
    def greater_equal(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a >= b`."""
    def hamming_distance(self, a: Operand, b: Operand, axis: Axes = -1, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """How many elements differ between `a` and `b` over `axis`: a count, not a share."""
    def hypot(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`sqrt(a * a + b * b)`, without overflow. At the origin the gradients are 0."""
    def isfinite(self, x: Operand, *, name: str | None = None) -> Variable:
        """Whether `x` is neither infinite nor NaN."""
    def isinf(self, x: Operand, *, name: str | None = None) -> Variable:
        """Whether `x` is plus or minus infinity."""
    def isnan(self, x: Operand, *, name: str | None = None) -> Variable:
        """Whether `x` is NaN."""
    def jaccard_distance(self, a: Operand, b: Operand, axis: Axes = -1, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """`1 - sum(minimum(a, b)) / sum(maximum(a, b))` over `axis`, for masks or for weights that are not negative.

        Where both are all 0, it is 0 and has no gradient."""
    def less(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a < b`."""
    def less_equal(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a <= b`."""
    def lgamma(self, x: Operand, *, name: str | None = None) -> Variable:
        """The logarithm of the gamma function's absolute value. It is inf at 0 and at the negative integers."""
    def log(self, x: Operand, *, name: str | None = None) -> Variable:
        """The natural logarithm."""
    def log10(self, x: Operand, *, name: str | None = None) -> Variable:
        """The logarithm to base 10."""
    def log1p(self, x: Operand, *, name: str | None = None) -> Variable:
        """`log(1 + x)`, accurate near 0."""
    def log2(self, x: Operand, *, name: str | None = None) -> Variable:
        """The logarithm to base 2."""
    def logaddexp(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`log(exp(a) + exp(b))`, without overflow. Where both are -inf, the gradients are 0."""
    def logical_and(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a & b` of booleans."""
    def logical_not(self, x: Operand, *, name: str | None = None) -> Variable:
        """`~x` of booleans."""
    def logical_or(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a | b` of booleans."""
    def logical_xor(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a ^ b` of booleans."""
    def logsumexp(self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """`log(sum(exp(x)))`, without overflow. Where all of `x` is -inf, it is -inf and the gradient is 0."""
    def manhattan_distance(self, a: Operand, b: Operand, axis: Axes = -1, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """`sum(abs(a - b))` over `axis`. Equal elements get no gradient."""
    def maximum(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """The larger of the two, or NaN if either is. In a tie each gets half of the gradient."""
    def minimum(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """The smaller of the two, or NaN if either is. In a tie each gets half of the gradient."""
    def mod(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a % b`, with the sign of `b`. An integer modulo 0 gives 0."""
    def moments(self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None) -> tuple[Variable, Variable]:
        """The mean and the biased variance over `axis`."""
    def multiply(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a * b`."""
    def negative(self, x: Operand, *, name: str | None = None) -> Variable:
        """`-x`."""
    def not_equal(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a != b`."""
    def polygamma(self, n: int, x: Operand, *, name: str | None = None) -> Variable:
        """The `n`-th derivative of `digamma`. At the negative integers it is inf for odd `n`, and NaN for even `n`."""
    def power(self, x: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`x ** b`. With integers, a negative power is rounded toward zero."""
    def reciprocal(self, x: Operand, *, name: str | None = None) -> Variable:
        """`1 / x`."""
    def rint(self, x: Operand, *, name: str | None = None) -> Variable:
        """The nearest whole number, and the even one in a tie."""
    def round(self, x: Operand, decimals: int = 0, *, name: str | None = None) -> Variable:
        """`x` rounded to `decimals` places, and to the even digit in a tie."""
    def rsqrt(self, x: Operand, *, name: str | None = None) -> Variable:
        """`1 / sqrt(x)`."""
    def sign(self, x: Operand, *, name: str | None = None) -> Variable:
        """-1, 0 or 1, and NaN for NaN."""
    def sin(self, x: Operand, *, name: str | None = None) -> Variable:
        """The sine of `x` in radians."""
    def sinh(self, x: Operand, *, name: str | None = None) -> Variable:
        """The hyperbolic sine."""
    def sqrt(self, x: Operand, *, name: str | None = None) -> Variable:
        """The square root."""
    def square(self, x: Operand, *, name: str | None = None) -> Variable:
        """`x * x`."""
    def standardize(self, x: Operand, axis: Axes = -1, epsilon: float = 0.0, *, name: str | None = None) -> Variable:
        """`(x - mean) / sqrt(variance + epsilon)` over `axis`. Where that is 0 / 0, it is 0 and has no gradient."""
    def subtract(self, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a - b`."""
    def tan(self, x: Operand, *, name: str | None = None) -> Variable:
        """The tangent of `x` in radians."""
    def tanh(self, x: Operand, *, name: str | None = None) -> Variable:
        """The hyperbolic tangent."""
    def trunc(self, x: Operand, *, name: str | None = None) -> Variable:
        """`x` without its fraction."""
    def var(self, x: Operand, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0, name: str | None = None) -> Variable:
        """The variance over `axis`. The squared deviations are divided by their number less `ddof`, as in NumPy."""

class ArrayOps(Namespace):
    math: MathOps
    nn: NnOps
    cnn: CnnOps
    rnn: RnnOps
    loss: LossOps
    image: ImageOps
    linalg: LinalgOps
    fft: FftOps
    random: RandomOps
    bitwise: BitwiseOps
    def all(self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """Whether every value over `axis` is true, or not zero."""
    def any(self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """Whether any value over `axis` is true, or not zero."""
    def arange(self, start: Operand, stop: Operand | None = None, step: Operand = 1, dtype: DTypeLike | None = None, *, name: str | None = None) -> Variable:
        """`start`, `start + step`, ... up to but without `stop`, as in NumPy.

        Each may be a number, a dim or a scalar variable. With a variable, the length depends on the data."""
    def argmax(self, x: Operand, axis: int | None = None, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """The index of the first largest value (or first NaN) along `axis`, or in the flattened array."""
    def argmin(self, x: Operand, axis: int | None = None, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """The index of the first smallest value (or first NaN) along `axis`, or in the flattened array."""
    def argsort(self, x: Operand, axis: int | None = -1, *, descending: bool = False, name: str | None = None) -> Variable:
        """The indices that sort `x` along `axis`, or the flattened array.

        Equal elements keep their order, in either direction. NaN counts as the largest value."""
    def broadcast_to(self, x: Operand, shape: ShapeLike, *, name: str | None = None) -> Variable:
        """`x` repeated along its missing axes, and those of size 1, to fill `shape`."""
    def cast(self, x: Operand, dtype: DTypeLike, *, name: str | None = None) -> Variable:
        """`x` in another dtype. A float loses its fraction, and one that the integer cannot hold is undefined."""
    def checkpoint(self, fn: Callable[..., Any], *, name: str | None = None) -> Any:
        """`fn`, as a function that keeps only its inputs for derivatives of any order. They compute the rest again.

        It takes and returns what `fn` does: variables, or tuples, lists and dicts of them. `fn` may use outer variables,
        and draws the same random numbers each time that it is computed."""
    def concat(self, arrays: Sequence[Operand], axis: int = 0, *, name: str | None = None) -> Variable:
        """The arrays joined along an existing axis."""
    def cumprod(self, x: Operand, axis: int | None = None, *, exclusive: bool = False, reverse: bool = False, name: str | None = None) -> Variable:
        """The running product, with `cumsum`'s arguments. Its derivatives are right where factors are 0."""
    def cumsum(self, x: Operand, axis: int | None = None, *, exclusive: bool = False, reverse: bool = False, name: str | None = None) -> Variable:
        """The running sum along `axis`, or of the flattened array. `exclusive` leaves each element's own value out."""
    def einsum(self, subscripts: str, *operands: Any, name: str | None = None) -> Any:
        """The sum of products that `subscripts` describes, as in NumPy: "ij,jk->ik", "...ii->...i", "i,i".

        Operands are multiplied two at a time, the pair with the smallest result first. Axes under `...`
        broadcast. An axis with a letter broadcasts only if it is declared with size 1. If any operand is complex, the
        result is an `ad.Complex`."""
    def ensure_shape(self, x: Operand, shape: ShapeLike, what: str = "x", *, name: str | None = None) -> Variable:
        """`x`, known from here on to have `shape`. If it has not, the error calls it `what`."""
    def expand_dims(self, x: Operand, axis: Ints, *, name: str | None = None) -> Variable:
        """`x` with a new axis of size 1 at each place in `axis`."""
    def eye(self, N: Size, M: Size | None = None, k: Size = 0, dtype: DTypeLike = "float32", *, name: str | None = None) -> Variable:
        """An `N` by `M` matrix, square by default, with ones on the `k`-th diagonal above the main one."""
    def fixed_point(self, fn: Callable[..., Any], init: Any, *, tolerance: float | None = None, max_trips: int = 1000, name: str | None = None) -> Any:
        """The `z` for which `fn(z)` is `z`, found by applying `fn` again and again from `init`.

        `init` is an array, or tuples, lists and dicts of them, and `fn` may use outer variables. It ends when a trip moves
        each array by at most `tolerance` times its largest element: by default 1e-6 in float32 and 1e-12 in float64.
        If that takes more than `max_trips`, running it is a `ConvergenceError`.

        The derivative is that of the exact solution. It is a fixed point too, so it stores no trips."""
    def flatten(self, x: Operand, start_axis: int = 0, end_axis: int = -1, *, name: str | None = None) -> Variable:
        """`x` with the axes from `start_axis` to `end_axis` merged into one. By default, a vector."""
    def flip(self, x: Operand, axis: Axes = None, *, name: str | None = None) -> Variable:
        """`x` reversed along `axis`, or along all axes."""
    def full(self, shape: ShapeLike, fill_value: Operand, dtype: DTypeLike | None = None, *, name: str | None = None) -> Variable:
        """An array filled with `fill_value`, whose dtype it takes unless one is given."""
    def gather_nd(self, x: Operand, indices: Operand, batch_dims: int = 0, *, name: str | None = None) -> Variable:
        """The items of `x` at the coordinates that lie along the last axis of `indices`.

        A coordinate may be shorter than the rank of `x`, and then picks a slice. Negative ones count
        from the end. The first `batch_dims` axes of the two are paired off, and not indexed."""
    def identity(self, x: Operand, *, name: str | None = None) -> Variable:
        """`x` again, as a variable of its own."""
    def if_cond(self, pred: Operand, then_fn: Callable[[], Any], else_fn: Callable[[], Any], *, name: str | None = None) -> Any:
        """The result of `then_fn()` if the boolean `pred` holds, else that of `else_fn()`. Only that branch is run.

        Both are called once, to trace them. They may use outer variables, and must return the same
        structure and shapes."""
    def interp(self, x: Operand, xp: Operand, fp: Operand, left: Operand | None = None, right: Operand | None = None, period: float | None = None, *, name: str | None = None) -> Variable:
        """The piecewise linear function through the points `(xp, fp)`, at each of `x`, as in NumPy.

        Outside `xp` it is `left` and `right`, by default the nearest of `fp`. With a `period` it repeats, and `xp` may be
        in any order. Without one, running it on an `xp` that falls anywhere is an `IndexRangeError`."""
    def linspace(self, start: Operand, stop: Operand, num: Size = 50, endpoint: bool = True, *, dtype: DTypeLike | None = None, axis: int = 0, name: str | None = None) -> Variable:
        """`num` evenly spaced numbers from `start` to `stop`, as in NumPy, and differentiable in both.

        If they are arrays, the numbers lie along a new `axis`. An integer `dtype` rounds down."""
    def matmul(self, a: Operand, b: Operand, trans_a: bool = False, trans_b: bool = False, *, name: str | None = None) -> Variable:
        """`a @ b` as in NumPy. `trans_a` and `trans_b` first swap that operand's last two axes."""
    def max(self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """The largest value over `axis`, or NaN if there is one. Ties share the gradient evenly."""
    def mean(self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """The average over `axis`. Integers and bool give float64, and an empty axis gives NaN."""
    def meshgrid(self, *xi: Operand, indexing: str = "xy", sparse: bool = False, name: str | None = None) -> list[Variable]:
        """Coordinate arrays from coordinate vectors, as in NumPy. "xy" swaps the first two axes, and "ij" does not."""
    def min(self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """The smallest value over `axis`, or NaN if there is one. Ties share the gradient evenly."""
    def moveaxis(self, x: Operand, source: Ints, destination: Ints, *, name: str | None = None) -> Variable:
        """`x` with some axes moved to new places, and the others in their order."""
    def nonzero(self, x: Operand, *, name: str | None = None) -> list[Variable]:
        """The indices of the elements that are not zero, one vector for each axis. Their length depends on the data."""
    def odeint(self, fn: Callable[..., Any], y0: Any, t: Operand, *, method: str = "dopri5", rtol: float | None = None, atol: float | None = None, max_steps: int = 100000, name: str | None = None) -> Any:
        """The solution of `dy/dt = fn(t, y)` at each of the times `t`, stacked on a new first axis. It is `y0` at `t[0]`.

        `y0` is an array, or tuples, lists and dicts of them, and `fn` may use outer variables. The times may rise or fall.

        "dopri5" keeps each step's error below `atol + rtol * abs(y)`, as SciPy's RK45 does. By default `rtol` is 1e-5 in
        float32 and 1e-8 in float64, and `atol` a hundredth of that. If it needs more than `max_steps` steps, besides one
        for each time, running it is a `ConvergenceError`. "rk4" takes one step from each time to the next, and reads no
        tolerance."""
    def one_hot(self, indices: Operand, num_classes: Size, axis: int = -1, dtype: DTypeLike = "float32", *, name: str | None = None) -> Variable:
        """A new `axis` of size `num_classes`, with 1 at each index and 0 elsewhere. A negative index is an error too."""
    def ones(self, shape: ShapeLike, dtype: DTypeLike = "float32", *, name: str | None = None) -> Variable:
        """An array of ones."""
    def ones_like(self, x: Operand, dtype: DTypeLike | None = None, *, name: str | None = None) -> Variable:
        """Ones in the shape of `x`, and in its dtype unless one is given."""
    def pad(self, x: Operand, pad_width: Any, mode: str = "constant", constant_values: Operand = 0, *, name: str | None = None) -> Variable:
        """`x` with elements added before and after each axis, as in NumPy.

        `mode` is "constant", "edge", "reflect", "symmetric" or "wrap". `pad_width` and
        `constant_values` are each one value, one (before, after) pair, or a pair for each axis."""
    def print(self, x: Operand | Complex, label: str | None = None, *, name: str | None = None) -> Any:
        """`x` again. Each time that the result is computed, it is printed after `label`, which is by default its name.

        Like any op, it runs only if an output needs its result. In a loop it prints on each trip. Export leaves it out.
        A complex array is printed as its two parts."""
    def prod(self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """The product over `axis`. Its derivatives are right where factors are 0."""
    def repeat(self, x: Operand, repeats: Operand, axis: int | None = None, *, name: str | None = None) -> Variable:
        """Each item along `axis`, or of the flattened array, `repeats` times over, as in NumPy.

        `repeats` is one count, or one for each item. If it is a variable, the length depends on the data."""
    def reshape(self, x: Operand, shape: ShapeLike, *, name: str | None = None) -> Variable:
        """The same elements in another shape. One size may be -1, which stands for what is left."""
    def reverse_sequence(self, x: Operand, lengths: Operand, seq_axis: int = 1, batch_axis: int = 0, *, name: str | None = None) -> Variable:
        """`x` with the first `lengths[i]` steps of sequence `i` reversed, and the padding after them left in place."""
    def roll(self, x: Operand, shift: ShapeLike, axis: Axes = None, *, name: str | None = None) -> Variable:
        """`x` moved `shift` places along `axis`, or in its flattened order. What leaves at one end enters at the other."""
    def scan(self, fn: Callable[..., Any], init: Any, xs: Any = None, *, length: Size | None = None, reverse: bool = False, name: str | None = None) -> tuple[Any, Any]:
        """Run `fn(carry, x) -> (carry, y)` over the first axis of `xs`. Returns the last carry and the stacked `y`s.

        Each of them may be a variable, `None`, or tuples, lists and dicts of them. Without `xs`, give
        `length`. `reverse` goes from the last item to the first, and each `y` stays at its item's place.
        `fn` is called once, to trace it, and may use outer variables."""
    def scatter(self, x: Operand, indices: Operand, updates: Operand, axis: int = 0, *, mode: str = "set", name: str | None = None) -> Variable:
        """A copy of `x` with `updates` combined in where `take(x, indices, axis)` would read, and broadcast to fit.

        `mode` is "set", "add", "mul", "min" or "max". Where an index repeats, every update counts, but
        in "set" the last one wins. In "min" and "max", ties share the gradient evenly."""
    def scatter_nd(self, x: Operand, indices: Operand, updates: Operand, *, mode: str = "set", name: str | None = None) -> Variable:
        """A copy of `x` with `updates` combined in where `gather_nd(x, indices)` would read. `mode` is as in `scatter`."""
    def searchsorted(self, a: Operand, v: Operand, side: str = "left", sorter: Operand | None = None, *, name: str | None = None) -> Variable:
        """For each of `v`, the first place at which it could go into the sorted vector `a`, or with "right" the last.

        As in NumPy, NaN counts as the largest value, and `sorter` may give the indices that sort `a`."""
    def segment_max(self, x: Operand, segment_ids: Operand, num_segments: Size, *, name: str | None = None) -> Variable:
        """The largest value of each segment. An empty one gives -inf, or the smallest integer. Ties share the gradient."""
    def segment_mean(self, x: Operand, segment_ids: Operand, num_segments: Size, *, name: str | None = None) -> Variable:
        """The average of each segment, with `segment_sum`'s arguments. An empty segment gives 0."""
    def segment_min(self, x: Operand, segment_ids: Operand, num_segments: Size, *, name: str | None = None) -> Variable:
        """The smallest value of each segment. An empty one gives inf, or the largest integer. Ties share the gradient."""
    def segment_prod(self, x: Operand, segment_ids: Operand, num_segments: Size, *, name: str | None = None) -> Variable:
        """The product of each segment, or 1 if it is empty. Its derivatives are right where factors are 0."""
    def segment_sum(self, x: Operand, segment_ids: Operand, num_segments: Size, *, name: str | None = None) -> Variable:
        """For each id below `num_segments`, the sum of the items of `x` that have it, or 0 if none has.

        `segment_ids` has the shape of the first axes of `x`, and need not be sorted. An id that is
        negative or too large is an error. Integers and bool are summed in 64 bits."""
    def sequence_mask(self, lengths: Operand, max_length: Size | None = None, dtype: DTypeLike = "bool", *, name: str | None = None) -> Variable:
        """For each length, a row that is true in that many first places. A length outside 0 to `max_length` is an error.

        Without `max_length` the rows are as long as the longest, so the shape depends on the data."""
    def shape(self, x: Operand, *, name: str | None = None) -> Variable:
        """The shape of `x` as an int64 vector."""
    def size(self, x: Operand, axis: int | None = None, *, name: str | None = None) -> Variable:
        """The number of elements in `x`, or along one of its axes, as an int64 scalar."""
    def sort(self, x: Operand, axis: int | None = -1, *, descending: bool = False, name: str | None = None) -> Variable:
        """`x` in the order that `argsort` gives. Each gradient goes back to the place that its element came from."""
    def split(self, x: Operand, indices_or_sections: Any, axis: int = 0, *, name: str | None = None) -> list[Variable]:
        """`x` cut along `axis` into that many equal parts, or before each of the indices."""
    def squeeze(self, x: Operand, axis: Axes = None, *, name: str | None = None) -> Variable:
        """`x` without the given axes of size 1. By default, without all that are declared as 1."""
    def stack(self, arrays: Sequence[Operand], axis: int = 0, *, name: str | None = None) -> Variable:
        """Arrays of one shape, joined along a new axis."""
    def std(self, x: Operand, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0, name: str | None = None) -> Variable:
        """The standard deviation over `axis`: the root of `sd.math.var`. Where it is 0, so is the gradient."""
    def stop_gradient(self, x: Operand, *, name: str | None = None) -> Variable:
        """`x`, treated as a constant by every derivative."""
    def sum(self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None) -> Variable:
        """The sum over `axis`, or of everything. Integers and bool are summed in 64 bits."""
    def sum_to(self, x: Operand, shape: ShapeLike, *, name: str | None = None) -> Variable:
        """`x` summed down to `shape`, which must broadcast to its own. This undoes a broadcast in a derivative."""
    def swapaxes(self, x: Operand, axis1: int, axis2: int, *, name: str | None = None) -> Variable:
        """`x` with two axes exchanged."""
    def take(self, x: Operand, indices: Operand, axis: int | None = None, *, name: str | None = None) -> Variable:
        """The items of `x` at `indices` along `axis`, or in the flattened array. Negative indices count from the end."""
    def take_along_axis(self, x: Operand, indices: Operand, axis: int | None = -1, *, name: str | None = None) -> Variable:
        """For each position on the other axes, the items of `x` at `indices` along `axis`, as in NumPy."""
    def tensordot(self, a: Operand, b: Operand, axes: Any = 2, *, name: str | None = None) -> Variable:
        """The sum of products over the last `axes` axes of `a` and the first of `b`, or over two lists of axes."""
    def tile(self, x: Operand, reps: ShapeLike, *, name: str | None = None) -> Variable:
        """`x` laid end to end `reps` times along each axis. As in NumPy, `reps` lines up with the last axes."""
    def top_k(self, x: Operand, k: Size, axis: int = -1, largest: bool = True, *, name: str | None = None) -> tuple[Variable, Variable]:
        """The `k` largest (or smallest) values along `axis`, best first, and their indices.

        Of equal values the first wins, and NaN counts as the largest."""
    def transpose(self, x: Operand, axes: Axes = None, *, name: str | None = None) -> Variable:
        """`x` with its axes in the order given, or reversed."""
    def unique(self, x: Operand, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False, axis: int | None = None, *, name: str | None = None) -> Any:
        """The distinct elements of `x`, or its distinct slices along `axis`, sorted. Their number depends on the data.

        As in NumPy, each flag adds a result: where each first occurs, the indices that rebuild `x` from
        them, and how often each occurs. All NaNs count as one. The gradient goes to the first occurrence."""
    def unstack(self, x: Operand, axis: int = 0, *, name: str | None = None) -> list[Variable]:
        """The items of `x` along `axis`, whose size must be declared."""
    def where(self, condition: Operand, a: Operand, b: Operand, *, name: str | None = None) -> Variable:
        """`a` where `condition` holds, and `b` elsewhere.

        Elementwise ops, broadcasts and sums that feed it add nothing to a gradient where they were not
        selected, even if they are NaN or infinite there."""
    def while_loop(self, cond_fn: Callable[..., Any], body_fn: Callable[..., Any], init: Sequence[Any], *, max_trips: Operand | None = None, name: str | None = None) -> Any:
        """Replace the tuple `init` with `body_fn(*items)` for as long as `cond_fn(*items)` holds, and return it.

        Both are called once, to trace them, and may use outer variables. If the condition still holds after `max_trips`
        trips, which is an integer, a dim or an integer variable, running it is a `ConvergenceError`."""
    def zeros(self, shape: ShapeLike, dtype: DTypeLike = "float32", *, name: str | None = None) -> Variable:
        """An array of zeros."""
    def zeros_like(self, x: Operand, dtype: DTypeLike | None = None, *, name: str | None = None) -> Variable:
        """Zeros in the shape of `x`, and in its dtype unless one is given."""
