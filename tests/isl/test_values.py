"""Values and gradients against independent references, on every back end."""

import functools
import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from scipy import stats

import gpulosses
from gpulosses._isl import bins
from gpulosses._isl import reference as xla
from tests import kernels
from tests.compare import assert_close, in_float64
from tests.isl import reference
from tests.isl.reference import samples
from tests.meshes import mesh_of, put


def sliced(fake, real, directions, temperature=None, **options):
    return gpulosses.sliced_invariant_statistical_loss(
        fake, real, directions=directions, temperature=temperature, **options
    )


def check_against_float64(shape, temperature, implementation, tolerance=1e-4, **options):
    args = samples(*shape) + (() if temperature is None else (np.float32(temperature),))
    everything = functools.partial(jax.value_and_grad, argnums=range(len(args)))
    ours = everything(functools.partial(sliced, implementation=implementation, **options))
    truth = everything(functools.partial(reference.loss, **options))
    assert_close(jax.jit(ours)(*args), in_float64(truth, *args), tolerance)


@pytest.mark.parametrize(
    ("shape", "histogram", "temperature"),
    [
        ((19, 3, 5, 2), "exact", None),
        ((7, 4, 3, 1), "rbf", 0.3),
        ((1, 1, 1, 1), "exact", 0.5),
        pytest.param((14, 5, 130, 36), "exact", 0.2, marks=pytest.mark.slow),
        ((13, 10, 3, 9), "rbf", None),
        pytest.param((9, 2, 130, 257), "exact", None, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_matches_float64(shape, histogram, temperature, backend):
    check_against_float64(shape, temperature, backend, histogram=histogram)


@pytest.mark.parametrize("histogram", ["exact", "rbf"])
@pytest.mark.parametrize("num_fakes", [2, 16, 17, 66])
@pytest.mark.slow
def test_any_number_of_fakes(num_fakes, histogram):
    check_against_float64((21, num_fakes, 3, 5), None, None, histogram=histogram)


@pytest.mark.skipif(not kernels.ON_HOPPER, reason="too large for the interpreter")
@pytest.mark.parametrize(
    ("shape", "histogram", "temperature"),
    [
        ((1000, 10, 100, 784), "exact", None),
        ((16411, 10, 1031, 2), "exact", 0.1),
        ((16411, 10, 259, 64), "exact", 0.1),
        ((4099, 32, 259, 2), "rbf", 0.1),
        ((1031, 32, 131, 67), "rbf", None),
        ((100003, 10, 1, 1), "exact", None),
        ((1031, 64, 131, 1), "exact", None),
        ((517, 64, 131, 3), "rbf", None),
        ((517, 37, 131, 35), "exact", 0.1),
        ((1031, 1, 300, 100), "exact", None),
        ((1031, 7, 131, 7), "exact", None),
        ((3, 5, 2, 12), "exact", 0.3),
        ((137, 10, 20, 49155), "exact", 0.1),
        ((1031, 32, 131, 259), "rbf", None),
    ],
    ids=str,
)
def test_large_awkward_sizes_on_the_gpu(shape, histogram, temperature, mosaic):
    check_against_float64(shape, temperature, mosaic, histogram=histogram)


@pytest.mark.parametrize("histogram", ["exact", "rbf"])
def test_default_precision_survives_a_large_offset(histogram, backend):
    fake, real, directions = samples(12, 5, 4, 12)
    args = (fake + 1e4, real + 1e4, directions)
    with jax.default_matmul_precision("default"):
        loss = functools.partial(sliced, histogram=histogram, implementation=backend)
        ours = jax.value_and_grad(loss)(*args, 0.3)
    truth = jax.value_and_grad(functools.partial(reference.loss, histogram=histogram))
    # The kernels keep 16 bits of each factor. XLA's tf32 keeps 11.
    tolerance = 1e-3 if backend == "mosaic" else 2e-2
    assert_close(ours, in_float64(truth, *args, 0.3), tolerance)


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("dim", [2, 6])
def test_uneven_blocks_of_directions(monkeypatch, dim, implementation):
    monkeypatch.setattr(xla, "_PROJECTIONS_PER_BLOCK", 3 * 11 * 4)
    check_against_float64((11, 4, 7, dim), 0.3, implementation)


@pytest.mark.slow
def test_every_loop_of_a_large_problem(monkeypatch):
    """Blocks, fakes, trees and terms all take several steps, and leave a remainder."""
    monkeypatch.setattr(xla, "_PROJECTIONS_PER_BLOCK", 1)
    monkeypatch.setattr(xla, "_ENTRIES_PER_SAMPLE", 15)
    monkeypatch.setattr(bins, "_MAX_UNROLLED_FAKES", 0)
    monkeypatch.setattr(bins, "_ENTRIES_PER_TREE", 2 * 5 * 12 * 3)
    monkeypatch.setattr(bins, "_TERMS_PER_STEP", 2)
    args, tangents = samples(12, 5, 5, 7), samples(12, 5, 5, 7, seed=1)

    def derivatives(loss, *args):
        return jax.jvp(loss, args[:3], args[3:]), jax.grad(loss, (0, 1, 2))(*args[:3])

    sharded = put(mesh_of(AxisType.Explicit), [P("batch"), P("batch"), P()] * 2, args + tangents)
    ours = functools.partial(derivatives, functools.partial(sliced, implementation="xla"))
    truth = in_float64(functools.partial(derivatives, reference.loss), *args, *tangents)
    assert_close(jax.jit(ours)(*sharded), truth)


def test_features_on_several_devices():
    args, step = samples(8, 3, 4, 8), jax.jit(jax.grad(sliced))
    mesh = mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        ours = step(*put(mesh, [P(None, None, "batch"), P(None, "batch"), P()], args))
    assert_close(ours, in_float64(jax.grad(reference.loss), *args))


@pytest.mark.parametrize(("histogram", "num_fakes", "dim"), [("exact", 64, 2), ("rbf", 256, 784)])
def test_scratch_with_many_fakes(histogram, num_fakes, dim):
    sizes = (1000, num_fakes, dim), (1000, dim), (100, dim)
    shapes = [jax.ShapeDtypeStruct(size, "float32") for size in sizes]
    loss = functools.partial(sliced, histogram=histogram, implementation="xla")
    compiled = jax.jit(jax.value_and_grad(loss)).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * 2**20


@pytest.mark.parametrize("shape", [(39, 2, 6, 1), (7, 2, 3, 9)], ids=str)
@pytest.mark.across_versions
def test_unrolled_loops_and_their_tails(shape, monkeypatch, mosaic):
    monkeypatch.setattr("gpulosses._isl.kernels.pairs._MIN_PAIRS_TO_UNROLL", 0)
    monkeypatch.setattr("gpulosses._isl.kernels.narrow._BLOCKS", 1)
    check_against_float64(shape, 0.3, mosaic)


@pytest.mark.parametrize("divergence", reference.DIVERGENCES)
def test_divergences(divergence):
    check_against_float64((200, 4, 3, 2), None, None, divergence=divergence)


def test_callable_divergence_may_close_over_traced_values():
    args = samples(30, 4, 3, 2)

    def scaled(scale):
        return sliced(*args, divergence=lambda q: scale * jnp.sum((q - 0.2) ** 2))

    assert_close(jax.grad(scaled)(2.0), sliced(*args), 1e-6)


def test_exact_histogram_by_enumeration(backend):
    """The rarest bin is below 1e-25, and still has its relative precision."""
    fake, real = np.array([[0.0, 0.5, 4.0, 4.5, 5.0]], np.float32), np.array([0.25], np.float32)
    expected = [mpmath.mpf(0)] * 6
    for sides in itertools.product([1, -1], repeat=5):
        logits = (side * float(real[0] - x) / 0.2 for side, x in zip(sides, fake[0], strict=True))
        expected[sides.count(1)] += mpmath.fprod(map(mpmath.sigmoid, logits))
    ours = gpulosses.rank_histogram(fake, real, temperature=0.2, implementation=backend)
    np.testing.assert_allclose(ours, np.array(expected, float), rtol=2e-5)


def test_the_authors_values(backend):
    """They publish weights before normalising, so the totals come from their formula."""

    def weights(fakes, reals):
        fake, real = np.tile(fakes, (len(reals), 1)), np.array(reals)
        ranks = stats.logistic.cdf((real[:, None] - fake) / 0.1).sum(1)
        total = np.exp(-50 * (ranks[:, None] - np.arange(5)) ** 2).sum()
        options = {"temperature": 0.1, "histogram": "rbf", "implementation": backend}
        return total * np.asarray(gpulosses.rank_histogram(fake, real, **options))

    assert weights([1, 2, 3.1, 3.9], [3.6])[3] == pytest.approx(0.92038, abs=1e-5)
    spread = np.sum((weights([1, 2, 3, 4], np.arange(0.5, 5, 0.5)) - 0.2) ** 2)
    assert spread == pytest.approx(3.1929, abs=1e-4)


def test_cold_histogram_counts_hard_ranks():
    fake, real, _ = samples(300, 6, 1, 1)
    counts = np.bincount((fake < real[:, None]).sum((1, 2)), minlength=7)
    ours = gpulosses.rank_histogram(fake[..., 0], real[:, 0], temperature=1e-9)
    np.testing.assert_allclose(ours, counts / 300, atol=1e-6)


def test_sliced_loss_is_the_mean_over_flattened_projections():
    fake, real, directions = samples(40, 3, 4, 6)
    each = [gpulosses.invariant_statistical_loss(fake @ w, real @ w) for w in directions]
    images = fake.reshape(40, 3, 2, 3), real.reshape(40, 2, 3)
    assert_close(sliced(*images, directions), np.mean(each))
    assert_close(sliced(*images, directions.reshape(4, 2, 3)), np.mean(each))


def test_key_draws_random_directions():
    fake, real, _ = samples(40, 3, 1, 6)
    key = jax.random.key(3)
    drawn = gpulosses.sliced_invariant_statistical_loss(fake, real, key=key, num_directions=7)
    assert drawn == sliced(fake, real, gpulosses.random_directions(key, 7, 6))


@pytest.mark.parametrize("seed", range(5))
def test_order_scale_and_reflection_do_not_matter(seed):
    fake, real, directions = samples(50, 5, 4, 3, seed)
    rng = np.random.default_rng(seed)
    rows, columns, scale = rng.permutation(50), rng.permutation(5), -(10.0 ** rng.uniform(-25, 25))
    changed = sliced(scale * fake[rows][:, columns], scale * real[rows], directions)
    assert_close(changed, sliced(fake, real, directions))


def test_loss_levels_off_where_the_distributions_agree():
    rng = np.random.default_rng(0)
    fake, real = rng.normal(size=(500, 10, 50)), rng.normal(size=(500, 50))
    level = 10 / (11 * 500)
    assert sliced(fake, real, np.eye(50), 1e-6) == pytest.approx(level, rel=0.2)
