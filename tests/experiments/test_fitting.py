import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import divax as dx
from divax.experiments import compare_objectives, compare_on_narrow_family, fit


def test_defaults_fit_a_batch_with_zeros_and_one_hot_rows():
    p = np.random.default_rng(0).dirichlet(np.ones(20), (2, 32))
    p[0, 0], p[0, 1] = np.eye(20)[3], np.arange(20) % 2 / 10
    result = fit(p)
    assert abs(result.q - p).max() < 1e-4
    assert result.converged.shape == (2, 32)
    assert result.converged.all()
    h, ce, kl, objective = result.history
    assert h.shape == (1001, 2, 32)
    np.testing.assert_allclose(ce[0], np.log(20), rtol=1e-6)
    np.testing.assert_allclose(ce - kl, h, atol=3e-6)
    np.testing.assert_allclose(objective, ce, rtol=1e-6)


def test_lbfgs_with_another_objective_and_start():
    p = np.float32([[0.6, 0.3, 0.1], [0.1, 0.1, 0.8]])
    start = [0.98, 0.01, 0.01]
    result = fit(
        p, lambda p, q: dx.kl_divergence(q, p), init=start, optimizer=optax.lbfgs(), steps=40
    )
    np.testing.assert_allclose(result.q, p, atol=1e-5)
    np.testing.assert_allclose(result.history.objective[0], np.log(start / p) @ start, rtol=1e-5)


def test_a_model_shared_by_all_rows_finds_their_mean():
    result = fit(
        dx.Labels([0, 0, 0, 2]), init={"z": jnp.zeros(3)}, model=lambda w: dx.Logits(w["z"])
    )
    np.testing.assert_allclose(result.q, [0.75, 0, 0.25], atol=1e-4)
    np.testing.assert_allclose(jax.nn.softmax(result.params["z"]), result.q, atol=1e-6)


def test_a_short_run_says_that_it_has_not_converged():
    runs = compare_objectives([0.6, 0.3, 0.1], steps=3)
    assert not runs.converged
    assert not runs.passed


def test_the_narrow_family_matches_moments_under_kl_and_one_mode_under_reverse_kl():
    runs = compare_on_narrow_family()
    assert runs.passed
    grid = np.linspace(-4, 4, 49)
    for power in (1, 2):
        assert runs.cross_entropy.q @ np.float32(grid**power) == pytest.approx(
            runs.p @ grid**power, 1e-3
        )
    assert runs.reverse_kl.q @ np.float32(grid) == pytest.approx(1.5, abs=0.05)


@pytest.mark.parametrize(
    ("message", "arguments", "remedy"),
    [
        ("does not sum to 1", {"p": [0.5, 0.6]}, {"p": dx.Counts([0.5, 0.5])}),
        ("gives a class no mass", {"init": [1.0, 0.0]}, {"init": [0.99, 0.01]}),
        ("needs its first parameters", {"model": dx.Logits}, {"init": jnp.array([0.0, 1])}),
        ("how many classes", {"p": dx.Labels([0], 1.0)}, {"init": [0.2, 0.8]}),
        ("how many classes", {"p": dx.TopK([-np.log(2)], [0])}, {"init": [0.2, 0.8]}),
        ("0 or more", {"steps": -1}, {"steps": 1000}),
        ("none to fit", {"p": np.ones((0, 2))}, {"p": [0.5, 0.5]}),
    ],
)
@pytest.mark.slow
def test_bad_input_and_its_remedy(message, arguments, remedy):
    arguments = {"p": [0.5, 0.5]} | arguments
    with pytest.raises(ValueError, match=message):
        fit(**arguments)
    np.testing.assert_allclose(fit(**arguments | remedy).q, 0.5, atol=1e-4)
