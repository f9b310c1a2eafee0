import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

import divax as dx
from divax._src.comparison.per_row import measure_rows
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
        ("total_variation", "mean"): abs(p - q).sum(-1).mean() / 2,
        ("labels", "accuracy_p"): (p.argmax(-1) == Y[KEEP]).mean(),
        ("labels", "accuracy_q"): (q.argmax(-1) == Y[KEEP]).mean(),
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
    for level, value in summary["labels"]["probability_change"]["percentiles"].items():
        assert value == pytest.approx(np.percentile((q - p)[right], float(level)), abs=1e-6)
    assert summary["top_agreement"] == (p.argmax(-1) == q.argmax(-1)).mean()
    assert [row["row"] for row in summary["worst_rows"]] == list(
        np.flatnonzero(KEEP)[np.argsort(-kl)[:5]]
    )
    assert (summary["rows"], summary["masked_rows"], summary["unit"]) == (
        KEEP.sum(),
        (~KEEP).sum(),
        "bits",
    )


@pytest.mark.slow
def test_merging_does_not_depend_on_the_split():
    merged = compare(slice(0, 7)).merge(compare(slice(7, 7)).merge(compare(slice(7, None))))
    assert merged.summary() == compare().summary()
    with pytest.raises(ValueError, match="same base"):
        merged.merge(dx.compare([0.5, 0.5], [0.5, 0.5]))
    assert len(merged.merge(dx.compare([0.5, 0.5], [0.5, 0.5], 0, base=2)).rows["kept"]) == 41


@pytest.mark.slow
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
    assert dx.compare(p[:1], q[:1]).summary()["kl_divergence"]["finite_mean"] is None


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.slow
def test_no_statistic_exists_over_no_rows(rows):
    summary = dx.compare(dx.Logits(A[:rows]), dx.Logits(B[:rows]), Y[:rows], False).summary()
    counts = {"rows": 0, "masked_rows": rows, "infinite_rows": 0, "nan_rows": 0, "classes": 6}
    assert {key: summary.pop(key) for key in counts} == counts
    assert summary.pop("unit") == "nats"
    assert jax.tree.leaves(summary) == []
    assert summary["labels"].keys() == compare().summary()["labels"].keys()


@pytest.mark.parametrize(
    ("dtype", "ignore", "kept"),
    [(np.uint8, -100, [1, 1, 1]), (np.uint8, 255, [1, 0, 1]), (np.uint8, 259, [1, 1, 1])],
)
@pytest.mark.slow
def test_ignore_is_compared_as_a_number(dtype, ignore, kept):
    x = dx.Logits(np.zeros((300, 3), np.float32))
    labels = dx.Labels(np.array([156, 255, 3], dtype), ignore=ignore)
    assert dx.compare(x, x, labels, axis=0).rows["kept"].tolist() == kept


@pytest.mark.slow
def test_bad_labels_and_rows_raise_their_cause():
    with pytest.raises(ValueError, match=r"labels has a label out of range.*row is \[0\]"):
        dx.compare(dx.Logits(A), dx.Logits(B), np.r_[6, Y[1:]], np.r_[True, KEEP[1:]], base=2)
    with pytest.raises(ValueError, match="q has a logit of \\+inf"):
        dx.compare(dx.Logits(A), dx.Logits(B + np.float32(np.inf)), Y, KEEP, base=2)
    with pytest.raises(TypeError, match="does not take Normal"):
        dx.compare(dx.Normal(0.0, 1.0), dx.Normal(0.0, 1.0))
    with pytest.raises(ValueError, match="base must be above 1"):
        dx.compare(dx.Logits(A), dx.Logits(B), base=1)


@pytest.mark.slow
def test_labels_of_minus_100_are_skipped():
    skipped = dx.compare(dx.Logits(A), dx.Logits(B), np.where(KEEP, Y, -100), Y >= 0, base=2)
    assert skipped.summary() == compare().summary()


def of_values(kl, starts_sequence, kept=True):
    rows = {"kl_divergence": kl, "starts_sequence": starts_sequence, "kept": kept}
    return dx.Comparison({name: np.broadcast_to(x, kl.shape).ravel() for name, x in rows.items()})


def test_the_clustered_standard_error_is_that_of_the_sequences_means():
    kl = RNG.random((30, 1)) + RNG.random((30, 20)) / 10
    kept = (np.arange(20) >= 3) & (np.arange(30) % 7 > 0)[:, None]
    found = of_values(kl, np.arange(20) == 0, kept).summary()["kl_divergence"]
    expected = scipy.stats.sem(kl[kept[:, -1], 3:].mean(-1))
    assert found["clustered_standard_error"] == pytest.approx(expected, rel=1e-12)
    assert found["clustered_standard_error"] > 3 * found["standard_error"]


@pytest.mark.parametrize("marked", [True, False], ids=["sequences", "a flat list"])
def test_the_clustered_standard_error_matches_the_spread_of_repeated_runs(marked):
    random, means, errors = np.random.default_rng(1), [], []
    for _ in range(200):
        kl = random.random((400, 1)) + random.random((400, 8)) / 10
        kept = np.arange(8) < random.integers(1, 9, (400, 1))
        found = of_values(kl, marked & (np.arange(8) == 0), kept).summary()["kl_divergence"]
        means.append(found["mean"])
        errors.append(found["clustered_standard_error"])
    assert np.mean(errors) == pytest.approx(np.std(means), rel=0.15)


@pytest.mark.slow
def test_sequences_are_the_last_axis_of_the_rows_however_they_are_merged():
    p, q = A.reshape(8, 5, 6), B.reshape(8, 5, 6)
    parts = [dx.compare(dx.Logits(p[n : n + 2]), dx.Logits(q[n : n + 2])) for n in range(0, 8, 2)]
    summary = parts[0].merge(*parts[1:]).summary()
    kl = scipy.stats.entropy(np.exp(np.float64(p)), np.exp(np.float64(q)), axis=-1)
    expected = scipy.stats.sem(kl.mean(-1))
    assert summary["kl_divergence"]["clustered_standard_error"] == pytest.approx(expected, 1e-5)
    assert summary["worst_rows"][0]["index"] == list(np.unravel_index(kl.argmax(), kl.shape))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["logits", "counts"])
def test_each_row_near_far_masked_and_tied(form, implementation):
    random = np.random.default_rng(2)
    p = np.float32(random.standard_normal((8, 4, 150)) * np.array([[0.1], [1], [5], [15]]))
    gaps = np.array([0, 1e-5, 1e-3, 0.3, 3, 0.3, 0.3, 0.3])[:, None, None]
    q = np.float32(p + gaps * random.standard_normal(p.shape))
    p[5, :, ::3], q[6, :, ::3] = -np.inf, -1e9
    p[7], q[7] = np.round(p[7] / 4), np.round(q[7] / 4)
    labels = 3 * random.integers(0, 50, (8, 4)) + 1
    if form == "counts":
        p, q = np.exp(p), np.exp(q)
    make = dx.Logits if form == "logits" else dx.Counts
    rows = dx.compare(make(p), make(q), labels).rows
    p, q, labels = p.reshape(32, 150), q.reshape(32, 150), labels.ravel()
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = [np.longdouble(x) if form == "logits" else np.log(np.longdouble(x)) for x in (p, q)]
        lp, lq = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in logs)
        mixture = np.logaddexp(lp, lq) - np.log(np.longdouble(2))

        def expectation(logs, x):
            return np.where(logs == -np.inf, 0, np.where(x == np.inf, x, np.exp(logs) * x)).sum(-1)

        expected = {
            "kl_divergence": expectation(lp, lp - lq),
            "reverse_kl": expectation(lq, lq - lp),
            "js_divergence": (expectation(lp, lp - mixture) + expectation(lq, lq - mixture)) / 2,
            "total_variation": abs(np.exp(lp) - np.exp(lq)).sum(-1) / 2,
            "entropy_p": expectation(lp, -lp),
            "entropy_q": expectation(lq, -lq),
            "cross_entropy": expectation(lp, -lq),
            "label_log_prob_p": lp[np.arange(32), labels],
            "label_log_prob_q": lq[np.arange(32), labels],
        }
    for name, values in expected.items():
        np.testing.assert_allclose(rows[name], np.float64(values), 1e-5, 1e-17, err_msg=name)
    top_5 = np.argsort(-q, kind="stable")[:, :5]
    in_top_5 = (top_5 == p.argmax(-1)[:, None]).any(-1)
    assert 0 < in_top_5.mean() < 1
    np.testing.assert_array_equal(rows["top_5_agree"], in_top_5)
    np.testing.assert_array_equal(rows["top_class_p"], p.argmax(-1))
    np.testing.assert_array_equal(rows["top_class_q"], q.argmax(-1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rounded_to", "stored_as", "form"),
    [
        (jnp.bfloat16, jnp.bfloat16, dx.Logits),
        (jnp.bfloat16, jnp.float32, dx.Logits),
        (jnp.float16, jnp.float32, lambda x: dx.Logits(x, temperature=2.0)),
        (jnp.bfloat16, jnp.bfloat16, dx.Counts),
    ],
)
def test_the_rounding_kl_is_what_rounding_causes(rounded_to, stored_as, form):
    x = np.float32(2 * np.random.default_rng(3).standard_normal((2000, 40)))
    x = np.exp(x) if form is dx.Counts else np.c_[x - 40, np.full((2000, 1), -np.inf, np.float32)]
    summary = dx.compare(form(x), form(x.astype(rounded_to).astype(stored_as))).summary()
    assert summary["rounding_kl"]["mean"] == pytest.approx(summary["kl_divergence"]["mean"], 0.1)
    assert dx.compare(form(x), form(x)).summary()["rounding_kl"]["mean"] < 1e-11


@pytest.mark.slow
def test_one_distribution_against_many_lists():
    rows = dx.compare(dx.TopK.from_logits(A, 6), dx.Logits(B[0]), Y).rows
    expected = scipy.stats.entropy(np.exp(np.float64(A)), np.exp(np.float64(B[0])), axis=-1)
    np.testing.assert_allclose(rows["kl_divergence"], expected, rtol=1e-4)
    np.testing.assert_allclose(rows["label_log_prob_q"], scipy.special.log_softmax(B[0])[Y], 1e-5)


@pytest.mark.slow
def test_padded_classes_and_several_class_axes():
    expected = compare().rows
    padded = [dx.Logits(np.c_[x, np.full((40, 2), 9, np.float32)], classes=6) for x in (A, B)]
    cubes = [dx.Logits(x.T.reshape(2, 3, 40)) for x in (A, B)]
    for forms, axis in ((padded, -1), (cubes, (0, 1))):
        found = dx.compare(*forms, Y, KEEP, axis=axis, base=2)
        assert found.classes == 6
        for name, x in expected.items():
            np.testing.assert_allclose(found.rows[name], x, 1e-5, err_msg=name)


@pytest.mark.slow
def test_two_sets_of_hard_labels():
    summary = dx.compare(dx.Labels([5, 1, 2, 3]), dx.Labels([5, 1, 2, 2])).summary()
    assert (summary["top_agreement"], summary["infinite_rows"], summary["classes"]) == (
        0.75,
        1,
        None,
    )
    with pytest.raises(ValueError, match="classes="):
        dx.compare(dx.Labels([5, 1]), dx.Labels([5, 0]), [0, 1])
    scores = dx.compare(dx.Labels([5, 1], classes=6), dx.Labels([5, 0]), [0, 1]).summary()["labels"]
    assert (scores["accuracy_p"], scores["accuracy_q"]) == (0.5, 0)


def test_more_labels_than_float32_can_number():
    wide = dx.LinearLogits(np.ones((1, 0), np.float32), np.ones((0, 2**24 + 2), np.float32))
    with pytest.raises(ValueError, match="need float64"):
        dx.compare(wide, wide, [2**24 + 1])


def bucketed(shares, indices):
    listed = np.take_along_axis(shares, indices, -1)
    return np.c_[listed, 1 - listed.sum(-1)]


@pytest.mark.slow
@pytest.mark.parametrize("side", "pq")
def test_top_k_on_either_side(side):
    p, q = (scipy.special.softmax(np.float64(x), -1) for x in (A, B))
    forms = {"p": dx.Logits(A), "q": dx.Logits(B)}
    forms[side] = dx.TopK.from_logits(forms[side], 2)
    comparison = dx.compare(*forms.values(), Y, KEEP)
    rows, summary = {name: x[KEEP] for name, x in comparison.rows.items()}, comparison.summary()
    indices = np.argsort(-(p if side == "p" else q))[:, :2]
    coarse = {"p": bucketed(p, indices)[KEEP], "q": bucketed(q, indices)[KEEP]}
    expected = scipy.stats.entropy(*coarse.values(), axis=-1)
    np.testing.assert_allclose(rows["kl_divergence"], expected, rtol=1e-3)
    covered = 1 - coarse[side][:, -1]
    assert summary["covered_mass"] == {
        side: pytest.approx({"mean": covered.mean(), "min": covered.min()}, 1e-5)
    }
    np.testing.assert_array_equal(rows["tops_agree"], (p.argmax(-1) == q.argmax(-1))[KEEP])
    known = np.argsort(-q)[:, : 5 if side == "p" else 2]
    np.testing.assert_array_equal(rows["top_5_agree"], (p.argmax(-1) == known.T).any(0)[KEEP])
    whole, other = compare().summary()["labels"], "q" if side == "p" else "p"
    for name in ("accuracy_p", "accuracy_q", f"perplexity_{other}"):
        assert summary["labels"][name] == pytest.approx(whole[name], 1e-6)
    assert summary["labels"][f"perplexity_{side}"] is summary["labels"]["perplexity_ratio"] is None
    assert f"mass in {side.upper()}'s top k" in str(comparison)


def test_worst_rows_keep_their_sequence_and_token_when_batches_differ_in_length():
    def part(kl):
        return dx.Comparison({"kl_divergence": kl.ravel(), "kept": kl.ravel() >= 0}, shape=kl.shape)

    batches = [RNG.random(shape) for shape in ((2, 3), (1, 5), (3, 4))]
    sequences = [sequence for batch in batches for sequence in batch]
    first, second, third = map(part, batches)
    for merged in (first.merge(second, third), first.merge(second.merge(third))):
        worst = merged.summary(worst=23)["worst_rows"]
        found = [sequences[row["index"][0]][row["index"][1]] for row in worst]
        assert found == sorted(np.concatenate(sequences), reverse=True)


def test_shift():
    p, q = (x.reshape(8, 5, 6) for x in (A, B))
    ids = RNG.integers(0, 6, (8, 6))
    log_q = scipy.special.log_softmax(np.float64(q), -1)
    scores = np.take_along_axis(log_q, ids[:, 1:, None], -1)[..., 0]
    attention = RNG.random((8, 6)) < 0.8
    attended = attention[:, :-1] & attention[:, 1:]
    but_last = np.broadcast_to(np.arange(5) < 4, (8, 5))
    for labels, mask, keep in [
        (ids, None, np.ones((8, 5), bool)),
        (np.uint8(ids[:, :5]), True, but_last),
        (jnp.asarray(ids), np.float32(attention), attended),
        (ids[:, :5], attention[:1, :5], attended[0] & but_last),
        (np.where(attention, ids, -100), None, attention[:, 1:]),
        (dx.Labels(ids, ignore=2), None, ids[:, 1:] != 2),
    ]:
        rows = dx.compare(dx.Logits(p), dx.Logits(q), labels, mask, shift=True).rows
        np.testing.assert_array_equal(rows["kept"], keep.ravel())
        np.testing.assert_allclose(rows["label_log_prob_q"], (scores * keep).ravel(), 1e-5)
    with pytest.raises(ValueError, match="pass shift=True"):
        dx.compare(dx.Logits(p), dx.Logits(q), ids)
    with pytest.raises(ValueError, match="needs token ids"):
        dx.compare(dx.Logits(p), dx.Logits(q), shift=True)
    with pytest.raises(ValueError, match="one entry a row"):
        dx.compare(dx.Logits(p), dx.Logits(q), ids[:, :4], shift=True)


@pytest.mark.slow
def test_labels_that_are_one_token_off_get_a_warning():
    ids = np.random.default_rng(0).integers(0, 5, (2, 61))
    model = dx.Logits(3 * np.eye(5, dtype=np.float32)[ids[:, 1:]])
    with pytest.warns(UserWarning, match="pass shift=True"):
        dx.compare(model, model, ids[:, :-1])
    with pytest.warns(UserWarning, match="leave out shift=True"):
        dx.compare(model, model, ids[:, 1:], shift=True)
    with warnings.catch_warnings(action="error"):
        dx.compare(model, model, ids[:, :-1], shift=True)
        dx.compare(model, model, ids[:, 1:])


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0.7, np.linspace(1, 3, 40, dtype=np.float32)[:, None]])
def test_logits_are_brought_to_a_top_k_s_temperature(temperature):
    teacher = dx.TopK.from_logits(A, 6, temperature)
    p, q = (np.exp(np.float64(x) / temperature) for x in (A, B))
    linear = dx.LinearLogits(B, np.eye(6, dtype=np.float32))
    for student in (dx.Logits(B), dx.Logits(B, temperature), linear):
        found = dx.compare(teacher, student).rows["kl_divergence"]
        np.testing.assert_allclose(found, scipy.stats.entropy(p, q, axis=-1), 1e-4)
    found = dx.compare(dx.Logits(B), teacher).rows["kl_divergence"]
    np.testing.assert_allclose(found, scipy.stats.entropy(q, p, axis=-1), 1e-4)
    for student in (dx.Logits(B, 5.0), dx.Counts(q), dx.TopK.from_logits(B, 6)):
        with pytest.raises(ValueError, match=r"q is at temperature .* the same temperature"):
            dx.compare(student, teacher)


def test_one_class_is_refused_and_its_remedy_works():
    z = A[:, :1]
    with pytest.raises(ValueError, match="Bernoulli"):
        dx.compare(dx.Logits(z), dx.Logits(-z))
    rows = dx.compare(dx.Bernoulli(logits=z), dx.Bernoulli(logits=-z)).rows
    np.testing.assert_allclose(rows["kl_divergence"], (z * np.tanh(z / 2)).ravel(), 1e-5)


def test_blank_rows_are_counted():
    blank = np.arange(40) >= 30
    found = dx.compare(dx.Logits(A), dx.Logits(np.where(blank[:, None], 0, B)), Y, KEEP, base=2)
    assert found.summary()["blank_rows"] == (blank & KEEP).sum()
    assert not found.rows["blank_p"].any()
    assert "blank rows" in str(found)


def test_frequent_ties_are_blank_however_the_batches_were_split():
    ties = dx.compare([[0.5, 0.5]] * 3, [[0.5, 0.5]] * 3)
    certain = dx.compare([[1.0, 0.0]] * 3, [[1.0, 0.0]] * 3)
    assert "blank_rows" not in ties.merge(certain).summary()
    assert ties.merge(certain, ties).summary()["blank_rows"] == 6
    assert "blank_rows" not in ties.merge(ties, *[certain] * 20).summary()


@pytest.mark.slow
def test_logits_at_a_borrowed_temperature_have_no_perplexity():
    labels = dx.compare(dx.TopK.from_logits(A, 6, 2.0), dx.Logits(B), Y).summary()["labels"]
    assert labels["perplexity_q"] is None
    assert labels["accuracy_q"] == pytest.approx((B.argmax(-1) == Y).mean())


def test_an_output_layer_is_applied_in_full_precision():
    layer = dx.LinearLogits(A, B.T)
    measure = functools.partial(measure_rows, axis=-1, base=None, grids=(None, None))
    program = jax.jit(measure).lower(layer, layer, None, None).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
