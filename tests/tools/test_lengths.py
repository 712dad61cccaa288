"""The figures that `inspect` takes from a file in passes are NumPy's."""

import tempfile

import numpy as np
import pytest

from tarred_datasets.tools import lengths

RNG = np.random.default_rng(0)
CASES = {
    "one": np.array([2.5]),
    "ties": RNG.choice([0.0, -0.0, 1.0, np.nextafter(1, 2), 3e9], 40),
    "spread": RNG.lognormal(0, 9, 35),
}


@pytest.mark.parametrize("values", CASES.values(), ids=CASES)
def test_figures_are_exact_across_parts(values, monkeypatch):
    monkeypatch.setattr(lengths, "_AT_ONCE", 7)
    with tempfile.TemporaryFile() as file:
        kept = lengths.Lengths(file)
        for part in np.array_split(values, 3):
            kept.extend(part)
        order = np.argsort(values, kind="stable")
        assert [kept.ranked(rank) for rank in range(len(values))] == list(zip(order, values[order], strict=True))
        assert [kept.quantile(share) for share in (0, 0.5, 0.995)] == np.quantile(values, [0, 0.5, 0.995]).tolist()
        assert (kept.least, kept.most, kept.mean()) == (values.min(), values.max(), pytest.approx(values.mean()))
        assert (kept.every(3).tolist(), kept.count_above(1)) == (values[::3].tolist(), (values > 1).sum())
        assert kept.totals_before(np.arange(len(values) + 1)).tolist() == [0, *np.cumsum(values)]
