"""Writes tests/fixtures/statistics.json: what SciPy makes of designs that have a textbook test.

Run it from the repository's root. It needs numpy and scipy.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats

Array = NDArray[np.float64]
Test = dict[str, float]
RNG = np.random.default_rng(0)


def draw(*shape: int, centre: float = 0.08) -> Array:
    return np.round(RNG.normal(centre, 0.3, shape), 3)


def summary(result: Any) -> Test:
    low, high = result.confidence_interval(0.95)
    return {"margin": (high - low) / 2, "p": result.pvalue}


def case(name: str, sets: list[tuple[Array, list[int]]], result: Any, overall: Test | None = None) -> dict[str, Any]:
    return {
        "name": name,
        "sets": [(values.tolist(), clusters) for values, clusters in sets],
        "mean": np.mean([values.mean() for values, _ in sets]),
        "over_queries": summary(result),
        "overall": overall or summary(result),
    }


def with_seeds(name: str, values: Array) -> dict[str, Any]:
    """Cochran and Cox's test, from SciPy's standard errors and quantiles."""
    by_query, by_seed = values.mean(axis=0), values.mean(axis=1)
    variances = np.square([stats.sem(by_query), stats.sem(by_seed)])

    def margin(level: float) -> float:
        critical = stats.t.isf(level / 2, [len(by_query) - 1, len(by_seed) - 1])
        return float(np.average(critical, weights=variances) * np.sqrt(variances.sum()))

    p = optimize.brentq(lambda level: margin(level) - abs(values.mean()), 1e-30, 1, xtol=1e-300, maxiter=1000)
    overall = {"margin": margin(0.05), "p": p}
    return case(name, [(values, list(range(len(by_query))))], stats.ttest_1samp(by_query, 0), overall)


def main() -> None:
    first, second = draw(1, 25), draw(1, 25, centre=0)
    translations = [draw(1, 12) for _ in range(3)]
    passages = draw(1, 18)
    cases = [
        case("paired", [(first - second, list(range(25)))], stats.ttest_rel(first[0], second[0])),
        case(
            "translations",
            [(values, list(range(12))) for values in translations],
            stats.ttest_1samp(np.mean(translations, axis=0)[0], 0),
        ),
        case(
            "three questions on each passage",
            [(passages, [query // 3 for query in range(18)])],
            stats.ttest_1samp(passages.reshape(6, 3).mean(axis=1), 0),
        ),
        with_seeds("two seeds", draw(2, 10)),
        with_seeds("seeds that differ widely", draw(3, 15) + draw(3, 1)),
        with_seeds("a large effect", draw(5, 20, centre=0.7)),
    ]
    lines = ",\n".join(json.dumps(one) for one in cases)
    Path("tests/fixtures/statistics.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
