import numpy as np
import pytest
import scipy.special
import scipy.stats

import divax as dx
from tests import oracle

RNG = np.random.default_rng(0)
A = RNG.standard_normal((40, 6), np.float32)
B = A + RNG.standard_normal((40, 6), np.float32) / 2
Y, KEEP = RNG.integers(0, 6, 40), RNG.random(40) < 0.8


def compare(rows=slice(None)):
    return dx.compare(dx.Logits(A[rows]), dx.Logits(B[rows]), Y[rows], KEEP[rows], base=2)


def test_the_summary():
    summary = compare().summary()
    p, q = (scipy.special.softmax(np.float64(x[KEEP]), -1) for x in (A, B))
    kl, right = scipy.stats.entropy(p, q, 2, -1), (np.arange(len(p)), Y[KEEP])
    expected = {
        ("kl_divergence", "mean"): kl.mean(),
        ("kl_divergence", "standard_error"): scipy.stats.sem(kl),
        ("kl_divergence", "min"): kl.min(),
        ("kl_divergence", "max"): kl.max(),
        ("entropy_p", "mean"): scipy.stats.entropy(p, base=2, axis=-1).mean(),
        ("entropy_q", "mean"): scipy.stats.entropy(q, base=2, axis=-1).mean(),
        ("cross_entropy", "mean"): -(p * np.log2(q)).sum(-1).mean(),
        ("reverse_kl", "mean"): scipy.stats.entropy(q, p, 2, -1).mean(),
        ("js_divergence", "mean"): oracle.js_divergence(p, q).mean() / np.log(2),
        ("labels", "perplexity_p"): 1 / scipy.stats.gmean(p[right]),
        ("labels", "perplexity_ratio"): scipy.stats.gmean(p[right] / q[right]),
    }
    for (group, name), value in expected.items():
        assert summary[group][name] == pytest.approx(value, rel=1e-5), (group, name)
    assert summary["kl_divergence"]["percentiles"]["90"] == pytest.approx(
        np.percentile(kl, 90), 1e-5
    )
    assert summary["labels"]["probability_change"]["mean"] == pytest.approx(
        (q - p)[right].mean(), 1e-4
    )
    assert summary["top_agreement"] == (p.argmax(-1) == q.argmax(-1)).mean()
    assert [row["row"] for row in summary["worst_rows"]] == list(
        np.flatnonzero(KEEP)[np.argsort(-kl)[:5]]
    )
    assert (summary["rows"], summary["masked_rows"], summary["unit"]) == (
        KEEP.sum(),
        (~KEEP).sum(),
        "bits",
    )


def test_merging_does_not_depend_on_the_split():
    merged = compare(slice(0, 7)).merge(compare(slice(7, 7)).merge(compare(slice(7, None))))
    assert merged.summary() == compare().summary()
    with pytest.raises(ValueError, match="same base"):
        merged.merge(dx.compare([0.5, 0.5], [0.5, 0.5]))


def test_infinite_rows_and_no_rows():
    p, q = [[0.5, 0.5]] * 3, [[1.0, 0.0], [0.25, 0.75], [0.5, 0.5]]
    summary = dx.compare(p, q).summary()
    kl = summary["kl_divergence"]
    assert (summary["infinite_rows"], kl["mean"], kl["percentiles"]["90"], kl["min"]) == (
        1,
        np.inf,
        np.inf,
        0,
    )
    assert kl["finite_mean"] == pytest.approx(np.log(4 / 3) / 4, rel=1e-5)
    nothing = dx.compare(p, q, mask=[0, 0, 0]).summary()["kl_divergence"]
    assert (nothing["mean"], nothing["max"]) == (0, None)
