"""Time matrix products of a few hundred shapes in anydiff, NumPy (on its BLAS) and PyTorch.

Each framework times them all in a fresh process, and the frameworks take turns. A time is the lowest of the rounds'
medians. "speed-up" is the fastest rival's time over ours. No time is shown unless every result agrees.
"""

from __future__ import annotations

import argparse
import statistics
import sys

import numpy as np

from benchmarks.products.measuring import FRAMEWORKS, Measurement, measure
from benchmarks.products.shapes import Product, families
from benchmarks.turns import OURS, add_options, cell, positive, speed_ups, take_turns
from benchmarks.workers import Failure

_TOLERANCE = {"float32": 1e-4, "float64": 1e-12}  # as a share of a digest's norm
_BEHIND = 0.95
_SUMMARY = "{:<14} {:>7} {:>15} {:>8} {:>8} {:>11}"


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    known = list(families())
    parser = argparse.ArgumentParser(prog="python -m benchmarks.products", description=__doc__)
    parser.add_argument("families", nargs="*", default=known, help=f"default: {' '.join(known)}")
    add_options(parser, list(FRAMEWORKS), rounds=2)
    parser.add_argument("--seconds", type=float, default=0.015, help="time for a product (default: %(default)s)")
    parser.add_argument("--rows", type=positive, default=25, help="of the worst products (default: %(default)s)")
    options = parser.parse_args(arguments)
    for unknown in set(options.families) - set(known):
        parser.error(f"there is no family {unknown!r}; choose from {', '.join(known)}")
    return options


def compare(products: list[Product], options: argparse.Namespace) -> dict[Product, dict[str, float]]:
    """Each product's time in each framework."""

    def disagreements(ours: list[Measurement], theirs: list[Measurement]) -> list[str]:
        return [
            str(product)
            for product, (_, own), (_, other) in zip(products, ours, theirs, strict=True)
            if not np.linalg.norm(own - other) <= _TOLERANCE[product.dtype] * np.linalg.norm(other)
        ]

    rounds, failures = take_turns(FRAMEWORKS, measure, (products, options.seconds), disagreements, options)
    for framework, failure in failures.items():
        print(f"{framework} cannot run them: {failure}")
    return {
        product: {framework: min(each[n].seconds for each in found) for framework, found in rounds.items()}
        for n, product in enumerate(products)
    }


def report(chosen: dict[str, list[Product]], times: dict[Product, dict[str, float]], rows: int) -> None:
    ours = {product: speed_ups(found).get(OURS) for product, found in times.items()}
    family_of = {product: family for family, products in chosen.items() for product in products}
    frameworks = next(iter(times.values())).keys()
    row = "{:<14} {:<32} {:>9}" + " {:>16}" * len(frameworks)
    print(row.format("family", "product", "speed-up", *(f"{framework} GFLOP/s" for framework in frameworks)))
    # With no rival to be behind, the worst are those of the lowest rate.
    for product in sorted(times, key=lambda each: ours[each] or each.flops / min(times[each].values()))[:rows]:
        rates = (cell(product.flops / seconds / 1e9, ".1f") for seconds in times[product].values())
        print(row.format(family_of[product], str(product), cell(ours[product]), *rates))
    if all(ours.values()):
        print("\n" + _SUMMARY.format("family", "shapes", "geometric mean", "lowest", "highest", f"under {_BEHIND}"))
        for family, products in (chosen | {"all": list(times)}).items():
            ratios = [ours[product] for product in products]
            cells = map(cell, (statistics.geometric_mean(ratios), min(ratios), max(ratios)))
            print(_SUMMARY.format(family, len(ratios), *cells, sum(ratio < _BEHIND for ratio in ratios)))


def main(arguments: list[str] | None = None) -> int:
    options = parse_arguments(arguments)
    chosen = {family: products for family, products in families().items() if family in options.families}
    try:
        times = compare([product for products in chosen.values() for product in products], options)
    except Failure as failure:
        print(failure, file=sys.stderr)
        return 1
    report(chosen, times, options.rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
