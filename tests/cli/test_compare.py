import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import scipy.stats
from safetensors.numpy import save_file

from divax.evaluation import array_files, file_comparison

# Small whole numbers, which every dtype holds exactly.
P, Q = np.random.default_rng(0).integers(1, 50, (2, 2, 6, 5))
KL = scipy.stats.entropy(P, Q, axis=-1)


@pytest.fixture(autouse=True)
def _small_blocks_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(file_comparison, "BLOCK_ELEMENTS", 15)
    monkeypatch.setattr(array_files, "_TILE", 2)
    monkeypatch.chdir(tmp_path)
    np.save("p.npy", np.float32(P))
    np.save("q.npy", np.float32(Q))


SAVERS = {
    "x.npy": lambda: np.save("x.npy", Q),
    "fortran.npy": lambda: np.save("fortran.npy", np.asfortranarray(Q, np.float32)),
    "big-endian.npy": lambda: np.save("big-endian.npy", Q.astype(">f4")),
    "x.npz": lambda: np.savez_compressed("x.npz", np.asfortranarray(Q, np.uint8)),
    "x.npz:q": lambda: np.savez("x.npz", other=P, q=np.float32(Q)),
    "x.safetensors": lambda: save_file({"q": np.int32(Q)}, "x.safetensors"),
}


@pytest.mark.parametrize("name", SAVERS)
def test_files_as_people_save_them(divax, name):
    SAVERS[name]()
    status, out, errors = divax(
        "compare", "p.npy", name, "--counts", "--json", "--save", "rows.npz"
    )
    assert (status, errors) == (0, "")
    assert json.loads(out)["kl_divergence"]["mean"] == pytest.approx(KL.mean(), rel=1e-5)
    np.testing.assert_allclose(np.load("rows.npz")["kl_divergence"], KL, rtol=1e-5)


def test_half_precision_logits_with_labels_a_mask_and_a_plot(divax):
    keep, labels = P[..., 0] > 10, P[..., 1] % 5
    save_file(
        {"logits": np.where(keep[..., None], P / 8, np.nan).astype(ml_dtypes.bfloat16)},
        "a.safetensors",
    )
    np.savez("b.npz", logits=np.float16(Q / 8), labels=np.where(keep, labels, -100), mask=keep)
    options = "--logits --labels b.npz:labels --mask b.npz:mask --base 2 --plot out.png"
    status, out, _ = divax("compare", "a.safetensors", "b.npz:logits", *options.split())
    p, q = np.exp(P / 8)[keep], np.exp(Q / 8)[keep]
    lines = {line[:23].strip(): line[23:].split() for line in out.splitlines()}
    assert status == 0
    assert float(lines["KL(P||Q), mean"][0]) == pytest.approx(
        scipy.stats.entropy(p, q, 2, -1).mean(), 1e-5
    )
    expected = scipy.stats.gmean(q.sum(-1) / q[np.arange(len(q)), labels[keep]])
    assert float(lines["perplexity of Q"][0]) == pytest.approx(expected, rel=1e-5)
    assert Path("out.png").stat().st_size > 10_000


def test_float64_is_not_rounded_and_json_is_strict(divax):
    np.save("a.npy", np.float32([[0.5, 0.5]] * 2))
    np.save("b.npy", [[1, 1e-60], [1, 0]])
    report = json.loads(divax("compare", "a.npy", "b.npy", "--json")[1], parse_constant=pytest.fail)
    assert report["kl_divergence"]["min"] == pytest.approx(30 * np.log(10) - np.log(2), rel=1e-12)
    assert (report["kl_divergence"]["mean"], report["infinite_rows"]) == ("inf", 1)


def spoiled(value):
    x = np.float32(Q)
    x[1, 2:, 3] = value
    np.save("bad.npy", x)


def cut(save, name):
    save()
    Path(name).write_bytes(Path(name).read_bytes()[:-20])


def claim_too_much():
    with open("bad.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 5)}
        )


def pad():
    np.save("p.npy", np.ones((2, 50_257)))
    np.save("bad.npy", np.ones((2, 50_304)))


BAD = [
    (lambda: spoiled(np.nan), "bad.npy --counts", "bad.npy: row 8 (at [1, 2]) has NaN"),
    (lambda: spoiled(-1), "bad.npy --counts", "--logits"),
    (lambda: None, "q.npy", "p.npy: row 0 (at [0, 0]) sums to"),
    (pad, "bad.npy", "padded vocabulary: save bad.npy again without its last 47"),
    (lambda: np.save("bad.npy", Q[0]), "bad.npy", "bad.npy has shape (6, 5)"),
    (lambda: cut(SAVERS["x.npy"], "x.npy"), "x.npy", "x.npy is truncated"),
    (lambda: cut(SAVERS["x.npz"], "x.npz"), "x.npz", "x.npz is truncated"),
    (lambda: cut(SAVERS["x.safetensors"], "x.safetensors"), "x.safetensors", "is truncated"),
    (claim_too_much, "bad.npy", "header claims"),
    (SAVERS["x.npz:q"], "x.npz", "several arrays; it has other, q"),
    (lambda: np.save("bad.npy", np.array([{}])), "bad.npy", "not real numbers"),
    (lambda: np.save("bad.npy", Q.astype(ml_dtypes.bfloat16)), "bad.npy", "bfloat16"),
    (lambda: Path("bad.pt").write_bytes(pickle.dumps(Q)), "bad.pt", "bad.pt is not a .npy"),
    (lambda: None, "missing.npy", "missing.npy does not exist"),
    (lambda: np.save("y.npy", P[..., 0]), "q.npy --counts --labels y.npy", "from 0 to 4"),
    (lambda: np.save("m.npy", 0 * P[..., 0]), "q.npy --counts --mask m.npy", "keeps no rows"),
    (lambda: np.save("m.npy", P[..., 0]), "q.npy --counts --mask m.npy", "A mask holds"),
    (
        lambda: Path("link.npy").symlink_to("q.npy"),
        "q.npy --counts --save link.npy",
        "overwrite an input",
    ),
]


@pytest.mark.parametrize(("prepare", "arguments", "cause"), BAD, ids=[case[2] for case in BAD])
def test_bad_input_gets_one_line_and_changes_no_file(divax, prepare, arguments, cause):
    prepare()
    Path("rows.npz").write_text("earlier results")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, errors = divax("compare", "--save", "rows.npz", "p.npy", *arguments.split())
    assert (status, out, errors.count("\n")) == (2, "", 1)
    assert cause in errors
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
