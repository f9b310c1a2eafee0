"""Token ids, padded vocabularies, hidden states, top-k teachers and llama.cpp's files."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from safetensors.numpy import save_file
from scipy.special import rel_entr

import divax as dx
from divax._src.comparison import file_comparison
from divax._src.comparison.readers.array_file import ArrayFile
from tests.cli.saved import (
    KL,
    LABELS,
    LOG_P,
    LOG_Q,
    Q_SHARES,
    append,
    kl_of_logits,
    perplexity,
    softmax,
)

LLAMA_CPP = Path(__file__).parent / "llama_cpp"


def assert_scored(result, keep, labels):
    summary, rows = result
    np.testing.assert_array_equal(rows["kept"].reshape(keep.shape), keep)
    assert summary["kl_divergence"]["mean"] == pytest.approx(KL[keep].mean(), 1e-5)
    expected = perplexity(Q_SHARES[keep], labels[keep])
    assert summary["labels"]["perplexity_q"] == pytest.approx(expected, 1e-5)


def test_labels_of_minus_100_need_no_mask(report):
    keep = LABELS != 2
    np.save("y.npy", np.where(keep, LABELS, -100))
    np.save("q.npy", np.where(keep[..., None], LOG_Q, np.nan))
    assert_scored(report("p.npy q.npy --labels y.npy"), keep, LABELS)


def test_shift(report, refusal):
    ids, line = np.c_[[3, 4], LABELS], "p.npy q.npy --labels ids.npy --shift"
    but_last = np.broadcast_to(np.arange(6) < 5, (2, 6))
    for tokens in (ids[:, :6], ids[:, :6].ravel(), ids[:, :6, None]):
        np.save("ids.npy", tokens)
        assert_scored(report(line), but_last, LABELS)

    # One sequence is padded on the left, and one on the right.
    np.save("attention.npy", [[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
    keep = np.array([[0, 0, 1, 1, 1, 0], [1, 1, 1, 0, 0, 0]], bool)
    assert_scored(report(f"{line} --mask attention.npy"), keep, LABELS)

    np.save("ids.npy", ids)  # As beside logits[:, :-1].
    assert_scored(report(line), np.ones((2, 6), bool), LABELS)
    assert "pass --shift" in refusal("p.npy q.npy --labels ids.npy")

    # Flat logits, whose sequences only the ids tell.
    for name, logits in (("p.npy", LOG_P), ("q.npy", LOG_Q)):
        append(name, *logits)
    append("ids.npy", *ids)
    assert_scored(report(line), np.ones((2, 6), bool), LABELS)
    append("ids.npy", *ids[:, :6])
    assert_scored(report(line), but_last, LABELS)
    assert "Give them with --labels" in refusal("p.npy q.npy --shift")


@pytest.mark.slow
def test_labels_that_are_one_token_off_get_a_warning(divax, report):
    ids = np.random.default_rng(0).integers(0, 5, (2, 61))
    np.save("x.npy", np.eye(5, dtype=np.float32)[ids[:, 1:]] * 3)
    np.save("ids.npy", ids[:, :-1])
    np.save("labels.npy", ids[:, 1:])
    for options, warning in {
        "ids.npy": "pass --shift",
        "ids.npy --shift": None,
        "labels.npy": None,
        "labels.npy --shift": "leave out --shift",
    }.items():
        status, _, errors = divax(*f"compare x.npy x.npy --logits --labels {options}".split())
        assert (status, warning in errors if warning else errors == "") == (0, True)


@pytest.mark.slow
def test_a_padded_vocabulary(report, refusal):
    np.save("x.npy", np.pad(LOG_Q, ((0, 0), (0, 0), (0, 3)), constant_values=np.nan))
    assert "pass --classes 5" in refusal("p.npy x.npy")
    assert "p.npy has only 5 classes" in refusal("p.npy x.npy --classes 8")
    assert "whole number" in refusal("p.npy x.npy --classes 0")
    summary, rows = report("p.npy x.npy --classes 5")
    np.testing.assert_allclose(rows["kl_divergence"], KL, rtol=1e-4)
    assert summary["classes"] == 5


HIDDEN, OTHER_HIDDEN = np.random.default_rng(1).standard_normal((2, 2, 6, 16), np.float32)
WEIGHT, OTHER_WEIGHT = np.random.default_rng(2).standard_normal((2, 16, 7), np.float32) / 2
BIAS = np.arange(7, dtype=np.float32) / 4


@pytest.fixture
def _hidden_states(report):
    np.savez("h.npz", p=HIDDEN, q=OTHER_HIDDEN)
    layers = {"flax": WEIGHT, "torch": OTHER_WEIGHT.T.copy(), "bias": BIAS}
    wrong = {"square": np.eye(16), "int8": np.int8(WEIGHT), "nan": WEIGHT * np.nan}
    save_file(layers | wrong, "w")


@pytest.mark.slow
@pytest.mark.usefixtures("_hidden_states")
@pytest.mark.parametrize(
    ("line", "p", "q"),
    [
        ("h.npz:p h.npz:q --weight w:flax", HIDDEN @ WEIGHT, OTHER_HIDDEN @ WEIGHT),
        (
            "h.npz:p h.npz:q --weight w:flax --q-weight w:torch --p-bias w:bias --softcap 2",
            2 * np.tanh((HIDDEN @ WEIGHT + BIAS) / 2),
            2 * np.tanh(OTHER_HIDDEN @ OTHER_WEIGHT / 2),
        ),
        (
            "p.npy h.npz:q --q-weight w:torch --bias w:bias --classes 5",
            LOG_P,
            (OTHER_HIDDEN @ OTHER_WEIGHT + BIAS)[..., :5],
        ),
    ],
    ids=["one layer", "a layer each", "beside logits"],
)
def test_hidden_states(report, line, p, q):
    np.save("y.npy", LABELS)
    summary, rows = report(f"{line} --labels y.npy")
    np.testing.assert_allclose(rows["kl_divergence"], kl_of_logits(p, q), rtol=1e-4)
    np.testing.assert_array_equal(rows["top_class_q"], q.argmax(-1))
    assert summary["labels"]["perplexity_q"] == pytest.approx(perplexity(softmax(q), LABELS), 1e-5)
    assert (summary["classes"], summary["rounding_kl"]["mean"]) == (q.shape[-1], None)


@pytest.mark.usefixtures("_hidden_states")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--weight w:square", "is square"),
        ("--weight w:int8", "without its scales"),
        ("--weight w:bias", "has 16 features"),
        ("--weight w:flax --bias w:flax", "one number for each class"),
        ("--bias w:bias", "Give --weight too"),
        ("--q-weight w:flax --p-bias w:bias", "Give --p-weight too"),
        pytest.param("--weight w:nan", "in the output layer", marks=pytest.mark.slow),
    ],
)
def test_bad_output_layers(refusal, options, cause):
    assert cause in refusal(f"h.npz:p h.npz:q {options}")


def bucketed_kl(p, q, listed):
    p, q = (np.c_[x * listed, (x * ~listed).sum(-1, keepdims=True)] for x in (p, q))
    return scipy.stats.entropy(p, q, axis=-1)


def least_kl(p, q, in_p, in_q):
    """Q's tail is all that it can have on the classes that only P lists."""
    only_p, only_q = in_p & ~in_q, in_q & ~in_p
    a, t, b, u = ((x * m).sum(-1) for x, m in ((p, only_p), (p, ~in_p), (q, only_q), (q, ~in_q)))
    common = (rel_entr(p, q) * (in_p & in_q)).sum(-1)
    return common + np.where(a * b > t * u, rel_entr(a, u) + rel_entr(t, b), rel_entr(a + t, b + u))


def likeliest(shares, k):
    return np.argsort(np.argsort(-shares, kind="stable")) < k


@pytest.mark.slow
def test_saved_top_k_on_either_side_or_both(report):
    p, q = softmax(LOG_P), softmax(LOG_Q)
    np.save("y.npy", LABELS)
    dx.TopK.from_logits(LOG_P, 3).save("teacher.safetensors")
    Path("served").mkdir()
    for number, rows in enumerate(np.split(LOG_Q.reshape(12, 5), [5])):
        indices = np.argsort(-rows, kind="stable")[:, :4]  # With no tail, and no class count.
        lists = dx.TopK(np.take_along_axis(rows, indices, -1), indices)
        lists.save(f"served/{number}.safetensors")
    in_p, in_q = likeliest(p, 3), likeliest(q, 4)
    covered = {"p": (p * in_p).sum(-1), "q": (q * in_q).sum(-1)}
    for line, expected, sides in [
        ("teacher.safetensors q.npy", bucketed_kl(p, q, in_p), "p"),
        ("p.npy served", bucketed_kl(p, q, in_q), "q"),
        ("teacher.safetensors served", least_kl(p, q, in_p, in_q), "pq"),
    ]:
        summary, rows = report(f"{line} --labels y.npy")
        np.testing.assert_allclose(rows["kl_divergence"], expected, 1e-3, 1e-7)
        assert summary["covered_mass"] == {
            x: pytest.approx({"mean": covered[x].mean(), "min": covered[x].min()}, 1e-5)
            for x in sides
        }
        np.testing.assert_array_equal(rows["tops_agree"], p.argmax(-1) == q.argmax(-1))
        assert summary["labels"]["accuracy_q"] == (q.argmax(-1) == LABELS).mean()
    own_entropy = scipy.stats.entropy(q, axis=-1)  # One class is all that its tail holds.
    np.testing.assert_allclose(rows["entropy_q"], own_entropy, 1e-5)
    summary, _ = report("served served --labels y.npy")
    assert (summary["classes"], summary["kl_divergence"]["max"]) == (None, 0)
    assert summary["labels"]["accuracy_q"] == (q.argmax(-1) == LABELS).mean()


@pytest.mark.slow
def test_a_top_k_at_another_temperature(divax, refusal):
    dx.TopK.from_logits(LOG_P, 3, temperature=2.0).save("warm.safetensors")
    dx.TopK.from_logits(LOG_Q, 3).save("plain.safetensors")
    status, out, errors = divax("compare", "warm.safetensors", "q.npy", "--logits", "--json")
    p, q = softmax(LOG_P / 2), softmax(LOG_Q / 2)
    expected = bucketed_kl(p, q, likeliest(p, 3)).mean()
    assert json.loads(out)["kl_divergence"]["mean"] == pytest.approx(expected, 1e-4)
    assert (status, "temperature, 2" in errors) == (0, True)
    np.save("y.npy", LABELS)
    out = divax("compare", "warm.safetensors", "q.npy", "--logits", "--json", "--labels", "y.npy")[
        1
    ]
    assert json.loads(out)["labels"]["perplexity_q"] is None
    assert "is at temperature 2" in refusal("warm.safetensors plain.safetensors")
    assert "with --logits" in divax("compare", "warm.safetensors", "q.npy")[2]
    assert "differ in temperature" in refusal("*.safetensors q.npy")


@pytest.mark.slow
def test_bad_top_k_files(refusal):
    indices = np.broadcast_to(np.arange(3), (2, 6, 3))
    dx.TopK(LOG_P[..., :3] + 2, indices, classes=5).save("x.safetensors")
    assert "x.safetensors has probabilities that sum to more" in refusal("x.safetensors q.npy")
    dx.TopK(LOG_P[..., :3], indices, classes=4).save("x.safetensors")
    assert "pass --classes 4" in refusal("x.safetensors q.npy")
    arrays = {"log_probs": LOG_P, "indices": LOG_P, "temperature": np.array(1.0)}
    for version, cause in (("1", "is not one TopK"), ("2", "Upgrade divax")):
        save_file(arrays, "x.safetensors", {"format": "divax.TopK", "version": version})
        assert cause in refusal("x.safetensors q.npy")


@pytest.mark.parametrize(
    ("changes", "classes", "cause"),
    [
        ({"indices": None}, "5", "has the arrays log_probs,"),
        ({"tail": np.zeros(1)}, "5", "has the arrays"),
        ({"temperature": np.array(np.nan)}, "5", "a temperature that is not positive"),
        ({"log_tail": np.zeros(7)}, "5", "is not one TopK"),
        ({}, "five", "the class count 'five'"),
    ],
)
def test_top_k_files_that_save_would_not_write(refusal, changes, classes, cause):
    arrays = {"log_probs": LOG_P, "indices": np.argsort(LOG_P)} | changes
    metadata = {"format": "divax.TopK", "version": "1", "classes": classes}
    save_file({name: x for name, x in arrays.items() if x is not None}, "x", metadata)
    message = refusal("x q.npy")
    assert (message.startswith("divax compare: x "), cause in message) == (True, True)


@pytest.mark.slow
def test_llama_cpp_against_the_figures_that_it_prints(report, monkeypatch):
    """The files are from experiments/save_llama_cpp.py, with llama.cpp b9222."""
    monkeypatch.setattr(file_comparison, "BLOCK_ELEMENTS", 16 * 301)
    shutil.copytree(LLAMA_CPP, "saved")
    last_line = Path("saved/figures.txt").read_text("utf-8").strip().splitlines()[-1]
    ppl, log_ratio, kl, rms, same_top = map(float, re.findall(r"(\S+) ±", last_line))
    summary, rows = report("saved/f32.kld saved/q4_0.kld")
    labels = summary["labels"]
    assert rows["kl_divergence"].shape == (3, 7)
    assert summary["kl_divergence"]["mean"] == pytest.approx(kl, abs=2e-5)
    assert labels["perplexity_q"] == pytest.approx(ppl, rel=5e-5)
    assert np.log(labels["perplexity_ratio"]) == pytest.approx(log_ratio, abs=5e-5)
    assert 100 * labels["probability_change"]["rms"] == pytest.approx(rms, abs=1e-3)
    assert 100 * summary["top_agreement"] == pytest.approx(same_top, abs=1e-3)


@pytest.mark.slow
def test_llama_cpps_clipped_classes_share_the_mass_that_is_left(in_folder):
    logits = np.r_[0, -3, np.linspace(-20, -16.5, 49_999)]
    log_probs, step = np.log(softmax(logits)), np.float32(16 / 65535)
    codes = np.r_[np.maximum(np.round((logits + 16) / step), 0), 0].astype(np.uint16)
    header = np.int32([3, len(logits), 1, 7, 8, 9]).tobytes()
    record = np.float32([step, log_probs[0] - 16]).tobytes() + codes.tobytes()
    Path("x.kld").write_bytes(b"_logits_" + header + record)
    file = ArrayFile("x.kld")
    found = np.exp(np.float64(file.whole()[0, 0]))
    assert file.batches[0].labels.tolist() == [[9]]
    np.testing.assert_allclose(found[:2], softmax(logits)[:2], rtol=2e-4)
    np.testing.assert_allclose(found[2:], softmax(logits)[2:].mean(), rtol=0.01)


def test_bad_llama_cpp_files(refusal):
    data = (LLAMA_CPP / "f32.kld").read_bytes()
    Path("a.kld").write_bytes(data)
    for cause, spoiled in {
        "but it has 13000": data[:13000],
        "wrote no logits": data[:12],
        "different tokens": data[:76] + bytes([data[76] ^ 1]) + data[77:],
    }.items():
        Path("b.kld").write_bytes(spoiled)
        assert cause in refusal("a.kld b.kld")
