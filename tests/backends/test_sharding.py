"""Sharded inputs give the oracle's result, and only per-row numbers cross devices."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import divax as dx
from tests import oracle
from tests.scenarios import hard_logits
from tests.sharded import assert_only_row_statistics_cross, make_mesh

pytestmark = pytest.mark.slow

A, B = (x[:16] for x in hard_logits(202))
KEEP = np.arange(16) % 5 != 0
KEEP[8:14] = False  # The shards keep different numbers of rows.
SPECS = {"rows": P(("x", "y")), "classes": P(None, "y"), "both": P("x", "y")}
KERNEL = "divax_rows_"


def mean_kl(a, b, keep, **keywords):
    return dx.kl_divergence(dx.Logits(a), dx.Logits(b), mask=keep, reduction="mean", **keywords)


def assert_right(values, mean, gradient):
    p, q = oracle.pair(dx.Logits(A), dx.Logits(B))
    expected = oracle.kl_divergence(p, q)
    assert oracle.relative_error(values, expected, 1e-10) < 1e-5
    assert oracle.relative_error(mean, expected[KEEP].mean()) < 1e-5
    gradient, covered = np.asarray(gradient), KEEP & (expected > 1e-10)
    assert oracle.gradient_error(gradient[covered], (q - p)[covered] / KEEP.sum()) < 1e-4
    assert (gradient[~KEEP] == 0).all()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("split", SPECS)
def test_under_a_mesh(kind, split):
    mesh, spec = make_mesh(kind), SPECS[split]
    a, b = jax.device_put((A, B), NamedSharding(mesh, spec))
    keep = jax.device_put(KEEP, NamedSharding(mesh, P(spec[0])))

    def run(a, b, keep):
        values = dx.kl_divergence(dx.Logits(a), dx.Logits(b))
        return values, *jax.value_and_grad(mean_kl, (0, 1))(a, b, keep)

    with jax.set_mesh(mesh):
        compiled = jax.jit(run).lower(a, b, keep).compile()
    values, mean, (_, gradient) = compiled(a, b, keep)
    assert_right(values, mean, gradient)
    assert gradient.sharding.is_equivalent_to(b.sharding, 2)
    assert_only_row_statistics_cross(compiled, rows=16)
    keeps_kernel = kind == AxisType.Explicit and split == "rows"
    assert (KERNEL in compiled.as_text()) == keeps_kernel


@pytest.mark.parametrize("split", ["rows", "both"])
def test_inside_shard_map(split):
    mesh, spec = make_mesh(AxisType.Auto), SPECS[split]
    name = "y" if split == "both" else None

    def local(a, b, keep):
        values = dx.kl_divergence(dx.Logits(a), dx.Logits(b), axis_name=name)
        return mean_kl(a, b, keep, axis_name=name, batch_axis_name=spec[0]), values

    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=(spec, spec, P(spec[0])), out_specs=(P(), P(spec[0]))
    )
    run = jax.jit(jax.value_and_grad(mapped, 1, has_aux=True))
    compiled = run.lower(A, B, KEEP).compile()
    (mean, values), gradient = compiled(A, B, KEEP)
    assert_right(values, mean, gradient)
    assert_only_row_statistics_cross(compiled, rows=16)
    assert (KERNEL in compiled.as_text()) == (split == "rows")


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_other_forms_with_replicated_partners_and_second_derivatives(kind):
    rng = np.random.default_rng(0)
    z, y = rng.standard_normal((8, 202), np.float32), rng.integers(0, 202, 8)
    prior = rng.dirichlet(np.ones(202)).astype(np.float32)

    def loss(z, temperature):
        q = dx.Logits(z, temperature, where=np.arange(202) != 201 - y.max() % 2 * 201)
        smoothed = dx.cross_entropy(dx.Labels(y % 200 + 1, 0.1), q, reduction="mean")
        return smoothed + dx.kl_divergence(q, prior, reduction="sum")

    def run(z):
        return jax.jvp(jax.value_and_grad(loss, (0, 1)), (z, 2.0), (z, 1.0))

    mesh = make_mesh(kind)
    sharded = jax.device_put(z, NamedSharding(mesh, SPECS["both"]))
    with jax.set_mesh(mesh):
        compiled = jax.jit(run).lower(sharded).compile()
    assert_only_row_statistics_cross(compiled, rows=8)

    def textbook(z, temperature):
        keep = np.flatnonzero(np.arange(202) != 201 - y.max() % 2 * 201)
        log_q = jax.nn.log_softmax(z[:, keep] / temperature)
        targets = 0.9 * np.float32(keep == y[:, None] % 200 + 1) + np.float32(0.1 / 201)
        kl = jax.numpy.exp(log_q) * (log_q - np.log(prior[None, keep]))
        return -(targets * log_q).sum(-1).mean() + kl.sum()

    expected = jax.jvp(jax.value_and_grad(textbook, (0, 1)), (z, 2.0), (z, 1.0))
    for a, b in zip(*map(jax.tree.leaves, (compiled(sharded), expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-6)


def test_eager_calls_and_vmap_on_explicit_shards_need_no_mesh_context():
    a, b = jax.device_put((A, B), NamedSharding(make_mesh(AxisType.Explicit), SPECS["both"]))
    expected = oracle.kl_divergence(*oracle.pair(dx.Logits(A), dx.Logits(B)))
    for kl in (dx.kl_divergence, jax.vmap(dx.kl_divergence)):
        assert oracle.relative_error(kl(dx.Logits(a), dx.Logits(b)), expected, 1e-10) < 1e-5
    with pytest.raises(ValueError, match="negative entries"):
        dx.kl_divergence(a, b)


@pytest.mark.quick
def test_tempered_counts_with_split_classes():
    def loss(counts, z):
        return dx.distillation_loss(dx.Counts(counts), dx.Logits(z), 2.0, axis_name="y")

    mapped = jax.shard_map(loss, mesh=make_mesh(AxisType.Auto), in_specs=P("y"), out_specs=P())
    expected = 4 * oracle.kl_divergence(*oracle.pair(dx.Counts([1, 1, 3, 3]), [0.25] * 4))
    actual = jax.jit(mapped)(np.float32([1, 1, 9, 9]), np.zeros(4, np.float32))
    assert oracle.relative_error(actual, expected) < 1e-5


def test_top_k_and_pairwise_of_explicitly_split_rows():
    mesh = make_mesh(AxisType.Explicit)
    a = jax.device_put(A, NamedSharding(mesh, SPECS["rows"]))
    p = oracle.probabilities(dx.Logits(A))
    with jax.set_mesh(mesh):
        mass = dx.TopK.from_logits(a, 3).mass
        table = dx.pairwise(dx.cross_entropy, dx.Logits(a))
    assert oracle.relative_error(mass, np.sort(oracle.rounded(p))[:, -3:].sum(-1)) < 1e-5
    assert oracle.relative_error(table, oracle.cross_entropy(p[:, None], p[None])) < 1e-4


def test_two_processes():
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("gloo listens on the host name's address, which is not loopback here")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.backends.two_processes", str(port)]
    root = Path(__file__).parents[2]
    workers = [
        subprocess.Popen([*command, rank], cwd=root, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=120)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    for output in outputs:
        errors = [float(x) for x in re.findall(r"error (\S+)", output)]
        assert len(errors) == 4
        assert max(errors) < 1e-5
