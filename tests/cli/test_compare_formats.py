"""The files that people really have: other dtypes, torch's, folders, and damaged ones."""

import gzip
import io
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from divax._src.cli import compare
from divax._src.comparison.readers import pytorch
from divax._src.comparison.readers.array_file import ArrayFile
from tests.cli.saved import KL, LABELS, LOG_P, LOG_Q, Q_SHARES, append, kl_of_logits, perplexity

pytestmark = pytest.mark.usefixtures("in_folder")
ROWS = LOG_Q.reshape(12, 5)


def read(argument):
    """The array as the comparison sees it, in blocks that straddle the batches."""
    file = ArrayFile(argument)
    rows = np.concatenate(list(file.blocks(5)))[: np.prod(file.row_shape, dtype=int)]
    np.testing.assert_array_equal(file.whole(), rows.reshape(file.shape))
    return rows.reshape(file.shape)


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def test_numpy_files_in_any_order_of_axes_and_bytes():
    fortran = np.asfortranarray(LOG_Q, ">f4")
    append("x.npy", fortran[:1].copy("F"), LOG_Q[:0], LOG_Q[1:])
    np.savez_compressed("x.npz", fortran)
    for name in ("x.npy", "x.npz"):
        assert_same(read(name), LOG_Q)


def test_bfloat16_as_jax_saves_it():
    x = jnp.asarray(LOG_Q.astype(ml_dtypes.bfloat16))
    jnp.save("x.npy", x)
    jnp.savez("x.npz", x)
    for name in ("x.npy", "x.npz"):
        assert_same(read(name), np.asarray(x))


@pytest.mark.parametrize(
    "dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float64", "int8", "uint16"]
)
def test_safetensors(dtype):
    x = abs(4 * LOG_Q).astype(dtype)
    save_file({"a": np.ones(3), "x": x, "z": np.ones(3, bool)}, "x.safetensors")
    assert_same(read("x.safetensors:x"), x)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16"])
def test_narrow_logits(report, dtype):
    x = (LOG_Q + 1).astype(dtype)
    save_file({"x": x}, "x.safetensors")
    summary, rows = report("p.npy x.safetensors")
    np.testing.assert_allclose(rows["kl_divergence"], kl_of_logits(LOG_P, x), rtol=1e-5)
    assert 1 / 3 < summary["rounding_kl"]["mean"] / kl_of_logits(LOG_Q, x).mean() < 3


@pytest.fixture
def torch(monkeypatch):
    monkeypatch.setattr(pytorch, "_RELOAD_BYTES", 100)
    return pytest.importorskip("torch")


@pytest.mark.slow
def test_what_torch_saves(torch, report):
    x = torch.tensor(LOG_Q)
    longer = torch.cat([x, x], dim=1)
    for name, saved in {
        "": x.clone().requires_grad_(),
        ":logits": {"logits": longer[:, :6], "labels": torch.tensor(LABELS), "step": 3},
        ":run.1": {"run": (longer, x.permute(2, 0, 1).contiguous().permute(1, 2, 0))},
        ":out": [{"out": x[:1], "n": torch.tensor(1)}, {"out": x[1:], "n": torch.tensor(2)}],
    }.items():
        torch.save(saved, "x.pt")
        assert_same(read(f"x.pt{name}"), LOG_Q)
    for dtype in ("bfloat16", "float16", "float8_e4m3fn"):
        torch.save(x.to(getattr(torch, dtype)), "x.pt")
        assert_same(read("x.pt"), LOG_Q.astype(dtype))
    torch.save({"logits": x, "labels": torch.tensor(LABELS)}, "x.pt")
    summary, rows = report("p.npy x.pt:logits --labels x.pt:labels")
    np.testing.assert_allclose(rows["kl_divergence"], KL, rtol=1e-4)
    assert summary["labels"]["perplexity_q"] == pytest.approx(perplexity(Q_SHARES, LABELS), 1e-5)


@pytest.mark.slow
def test_a_slice_of_one_element(torch):
    ids = torch.arange(20).reshape(5, 4)
    torch.save([x[:, -1] for x in ids.split(2)], "y.pt")
    assert ArrayFile("y.pt", has_classes=False).whole().tolist() == [3, 7, 11, 15, 19]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.slow
def test_what_torch_must_not_load(torch, refusal, monkeypatch):
    x = torch.tensor(LOG_Q)
    for saved, message in [
        ({"logits": x, "more": MakesAFolder()}, "holds Python objects"),
        (x.to_sparse(), "sparse"),
        (x.to(torch.complex64), "not real numbers"),
        ({"a": x, "b": x}, "Name one, as in x.pt:a"),
        ({"step": 1}, "holds no arrays"),
    ]:
        torch.save(saved, "x.pt")
        assert message in refusal("p.npy x.pt")
    assert not Path("unpickled").exists()
    torch.save(x, "x.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cpu"))
    assert "a newer torch" in refusal("p.npy x.pt")


def test_without_torch(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with zipfile.ZipFile("x.pt", "w") as archive:
        archive.writestr("x/data.pkl", b"")
    assert "pip install 'torch>=2.10'" in refusal("p.npy x.pt")


def save_batches(folder, batches, stem="batch"):
    Path(folder).mkdir(exist_ok=True)
    for number, batch in enumerate(batches):
        np.savez(f"{folder}/{stem}_{number}.npz", x=batch)


def test_folders_and_patterns_in_natural_order(report):
    save_batches("rows", ROWS)
    save_batches("cut[1]", np.split(LOG_P.reshape(12, 5), [3, 3, 11]))
    Path("rows/README.md").write_text("Not an array.")
    Path("rows/._batch_0.npz").write_text("What macOS leaves.")
    for line in ("p.npy rows", "cut[1] rows/batch_*.npz:x", "cut[1]:x q.npy"):
        summary, rows = report(line)
        np.testing.assert_allclose(rows["kl_divergence"].ravel(), KL.ravel(), rtol=1e-4)
    assert summary["worst_rows"][0]["index"] == list(np.unravel_index(KL.argmax(), KL.shape))


@pytest.mark.parametrize(
    "pattern", ["a [1]/x[q]_*", "a [1]/*_[01].npz", "a*1]/x[q]_?.npz", "./a [1]/*"]
)
def test_brackets_in_a_pattern(pattern):
    save_batches("a [1]", LOG_Q[:, None], "x[q]")
    assert_same(read(pattern), LOG_Q)
    assert_same(read(f"{Path.cwd()}/{pattern}"), LOG_Q)


def cut(x, how):
    """Ways to save an array of shape (sequences, tokens, ...)."""
    flat = x.reshape(-1, *x.shape[2:])
    return {
        "steps": list(x.swapaxes(0, 1)),
        "steps with their axis": np.split(x, x.shape[1], axis=1),
        "a prompt, then steps": np.split(x, range(3, x.shape[1]), axis=1),
        "steps of two batches": [step for half in np.split(x, 2) for step in half.swapaxes(0, 1)],
        "sequences": list(x),
        "sequences with their axis": np.split(x, len(x)),
        "flattened batches": np.split(flat, 2),
        "runs of 5": np.split(flat, range(5, len(flat), 5)),
    }[how]


@pytest.mark.parametrize(
    ("shape", "how"),
    [
        ((4, 6), "steps"),
        ((4, 4), "steps"),
        ((8, 4), "steps"),
        ((4, 6), "steps with their axis"),
        ((4, 6), "a prompt, then steps"),
        ((4, 6), "steps of two batches"),
        ((8, 2), "steps of two batches"),
    ],
)
def test_steps_are_not_paired_with_whole_sequences(refusal, shape, how):
    x = np.random.default_rng(0).standard_normal((*shape, 5), np.float32)
    np.savez("whole.npz", x=x, ids=x.argmax(-1), more_ids=np.c_[x.argmax(-1), x.argmin(-1)[:, 0]])
    save_batches("steps", cut(x, how))
    append("mask.npy", *cut(np.ones(shape), how))
    for line in (
        "whole.npz:x steps",
        "steps whole.npz:x",
        "steps steps --labels whole.npz:ids",
        "steps steps --labels whole.npz:more_ids --shift",
        "whole.npz:x whole.npz:x --mask mask.npy",
    ):
        assert "np.stack(steps, axis=1)" in refusal(line), line


@pytest.mark.parametrize("how", ["steps", "steps with their axis", "steps of two batches"])
def test_steps_beside_files_with_no_token_axis(refusal, how):
    x = np.random.default_rng(0).standard_normal((8, 12, 5), np.float32)
    np.savez("flat.npz", x=x.reshape(-1, 5), ids=x.argmax(-1).ravel())
    append("steps.npy", *cut(x, how))
    append("sequences.npy", *x)
    for line in (
        "flat.npz:x steps.npy",
        "steps.npy sequences.npy",
        "steps.npy steps.npy --labels flat.npz:ids",
    ):
        assert "np.stack(steps, axis=1)" in refusal(line), line


@pytest.mark.parametrize("height", [2, 4])
def test_top_classes_tell_consecutive_rows_from_steps(divax, report, refusal, height):
    p, noise = np.random.default_rng(0).standard_normal((2, 4, 16, 5), np.float32)
    q = p + noise / 10
    np.savez("p.npz", x=p, flat=p.reshape(-1, 5), ids=np.zeros((4, 16), int))
    append("q.npy", *q.reshape(-1, height, 5))
    rows = report("p.npz:x q.npy --labels p.npz:ids")[1]
    np.testing.assert_allclose(rows["kl_divergence"], kl_of_logits(p, q), 1e-4)

    append("q.npy", *noise.reshape(-1, height, 5))  # It matches in neither order.
    assert "may each be a step" in refusal("p.npz:x q.npy")
    status, out, _ = divax("compare", "p.npz:flat", "q.npy", "--logits", "--max-kl", 0.1)
    assert (status, "Rows in different orders" in out) == (1, True)


@pytest.mark.parametrize("shape", [(4, 6), (8, 4)])
@pytest.mark.parametrize(
    "how", ["sequences", "sequences with their axis", "flattened batches", "runs of 5"]
)
def test_consecutive_rows_are_not_taken_for_steps(report, shape, how):
    p, q = np.random.default_rng(0).standard_normal((2, *shape, 5), np.float32)
    np.save("p.npy", p)
    append("q.npy", *cut(q, how))
    np.testing.assert_allclose(report("p.npy q.npy")[1]["kl_divergence"], kl_of_logits(p, q), 1e-4)


def test_sequences_of_other_lengths_are_not_paired(refusal):
    append("p.npy", LOG_P[:, :2], LOG_P[:, 2:])
    append("q.npy", LOG_Q[:, 2:], LOG_Q[:, :2])
    assert "sequences of different lengths" in refusal("p.npy q.npy")


def test_worst_rows_keep_their_file_sequence_and_token(divax, report):
    save_batches("p", [LOG_P[:, :2], LOG_P[:, 2:]])
    save_batches("q", [LOG_Q[:, :2], LOG_Q[:, 2:]])
    expected = []
    for sequence, token in zip(*np.unravel_index(np.argsort(-KL, None), KL.shape), strict=True):
        batch = int(token >= 2)
        place = [int(sequence), int(token - 2 * batch)]
        expected.append((f"q/batch_{batch}.npz", place, [place[0] + 2 * batch, place[1]]))
    for count in (0, 7, 99):
        worst = report(f"p q --worst {count}")[0]["worst_rows"]
        assert [(x["file"], x["index_in_file"], x["index"]) for x in worst] == expected[:count]
    table = divax("compare", "p", "q", "--logits", "--worst", 1)[1]
    file, place, index = expected[0]
    assert table.endswith(f"{index} {KL.max():.3g} in {file} at {place}\n")


def test_more_files_than_may_be_open():
    resource = pytest.importorskip("resource")
    for number in range(300):
        np.save(f"{number}.npy", np.float32([[number, 0]]))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        (block,) = ArrayFile(".").blocks(300)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_array_equal(block[:, 0], np.arange(300))


def test_bad_folders(report, refusal):
    Path("run").mkdir()
    assert "run has no .npy" in refusal("p.npy run")
    assert "run/*.npy does not exist" in refusal("p.npy run/*.npy")
    save_batches("run", LOG_Q, "logits")
    save_batches("run", LABELS, "labels")
    assert "such as 'run/labels_*.npz'" in refusal("p.npy run")
    assert "put it in quotes" in refusal("p.npy run/logits_0.npz run/logits_1.npz")
    assert "overwrite an input" in refusal("p.npy run/logits_* --save run/logits_1.npz")
    np.savez("run/logits_1.npz", x=np.where(np.arange(6)[:, None] == 4, np.nan, LOG_Q[1]))
    assert "run/logits_1.npz has NaN in row 4." in refusal("p.npy run/logits_*")
    Path("run/logits_1.npz").unlink()
    assert "run/logits_* has shape (6, 5)" in refusal("p.npy run/logits_*")
    np.save("x.npy", LOG_Q.swapaxes(0, 1))
    assert "x.npy has shape (6, 2, 5)" in refusal("p.npy x.npy")


def zipped(name, data, **changes):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(name, data)
        for field, value in changes.items():
            setattr(archive.getinfo(name), field, value)
    return stream.getvalue()


def as_npy(x):
    np.save(stream := io.BytesIO(), x)
    return stream.getvalue()


OTHER_FILES = {
    "is empty": b"",
    "is a pickle": pickle.dumps(LOG_Q),
    "is text": "\ufeffcafé,thé\r\n0.5,0.5\r\n".encode(),
    "is an HDF5 file": b"\x89HDF\r\n\x1a\n\0\0",
    "is a model, not its logits": b"GGUF\3\0\0\0",
    "is compressed": gzip.compress(as_npy(LOG_Q), mtime=0),
    "Decrypt it": b"Salted__" + LOG_Q.tobytes(),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "numpy.fromfile": LOG_Q.tobytes(),
    "every kind of float8": as_npy(LOG_Q.astype(ml_dtypes.float8_e4m3fn)),
    "a dtype that NumPy cannot load": as_npy(LOG_Q.astype(ml_dtypes.float8_e5m2)),
    "is encrypted": zipped("x.npy", as_npy(LOG_Q), flag_bits=1),
    "Python cannot read": zipped("x.npy", as_npy(LOG_Q), compress_type=9),
    "Bad CRC": zipped("x.npy", as_npy(LOG_Q), CRC=1),
    "no .npy in it": zipped("x.csv", "0.5"),
    "more bytes in x.npy": zipped("x.npy", as_npy(LOG_Q) * 2),
}


@pytest.mark.parametrize("cause", OTHER_FILES)
def test_any_other_file_gets_one_line(refusal, cause):
    Path("x").write_bytes(OTHER_FILES[cause])
    assert cause in refusal("p.npy x")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors", "pt"])
def test_no_damage_gives_a_traceback(suffix):
    path = Path(f"x.{suffix}")
    {
        "npy": lambda: np.save(path, LOG_Q),
        "npz": lambda: np.savez_compressed(path, LOG_Q),
        "safetensors": lambda: save_file({"x": LOG_Q}, path),
        "pt": lambda: (torch := pytest.importorskip("torch")).save(torch.tensor(LOG_Q), path),
    }[suffix]()
    data = path.read_bytes()
    for place in range(0, len(data), 3):
        path.write_bytes(data[:place])
        with pytest.raises(ValueError, match=f"^x.{suffix} [^\n]*$"):
            read(str(path))
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x55]) + data[place + 1 :])
        try:
            found = read(str(path))
        except ValueError as error:
            found = str(error)
        if isinstance(found, str):
            assert (found.startswith(str(path)), found.count("\n")) == (True, 0), found
        elif suffix == "npz":  # The only one of these whose reader checks a checksum.
            assert_same(found, LOG_Q)


def test_an_unset_variable_is_not_the_current_folder(divax, report):
    assert "variable unset" in divax("compare", "p.npy", "q.npy", "--logits", "--mask", "")[2]


@pytest.mark.parametrize("error", [KeyError, MemoryError, RuntimeError, BaseException])
def test_a_crash_is_not_a_broken_bound(refusal, monkeypatch, error):
    def crash(*arguments, **keywords):
        raise error("two\nlines")

    monkeypatch.setattr(compare, "compare_files", crash)
    assert f"{error.__name__} in test_compare_formats.py" in refusal("p.npy q.npy --max-kl 0")


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_not_a_broken_bound(report):
    command = [sys.executable, "-m", "divax", "compare", "p.npy", "q.npy", "--logits"]
    with open("/dev/full", "w") as full:
        assert subprocess.run(command, stdout=full, stderr=full).returncode == 2


def test_ctrl_c_is_quiet(divax, report, monkeypatch):
    def interrupt(self, count):
        raise KeyboardInterrupt

    monkeypatch.setattr(compare.tqdm, "update", interrupt)
    assert divax("compare", "p.npy", "q.npy", "--logits", "--save", "x.npz") == (130, "", "")
    assert not Path("x.npz").exists()


@pytest.mark.slow
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_is_quiet(report, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "divax", "compare", "p.npy", "q.npy", "--logits"]
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")
