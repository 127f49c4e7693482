"""The norms of linear functions, and the bound on that of a convolution."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from gpulosses import convolution_norm_bound, operator_norm
from tests.compare import assert_close
from tests.meshes import mesh_of
from tests.spectral.matrices import gaussian, true_gradient, true_norm
from tests.spectral.test_spectral_norm import curvature, true_curvature

KEY = jax.random.key(0)
IMAGE = gaussian(2, 9, 8)


@eqx.filter_jit
def dense(layer, like):
    return jax.jacfwd(layer)(like).reshape(-1, like.size)


def with_weight(layer, weight):
    return eqx.tree_at(lambda layer: layer.weight, layer, weight)


@pytest.mark.parametrize(
    "make",
    [
        lambda: eqx.nn.Conv2d(2, 3, 3, stride=2, padding=2, dilation=(2, 1), key=KEY),
        lambda: eqx.nn.Conv2d(2, 4, 3, padding=1, groups=2, padding_mode="REFLECT", key=KEY),
        lambda: eqx.nn.ConvTranspose2d(2, 1, 3, stride=2, key=KEY),
    ],
)
@pytest.mark.across_versions
def test_convolution_gets_the_norm_of_its_dense_matrix(make):
    layer = make()
    norm, gradient = eqx.filter_value_and_grad(operator_norm)(layer, IMAGE, key=KEY)
    matrix, pullback = jax.vjp(lambda w: dense(with_weight(layer, w), IMAGE), layer.weight)
    assert_close(norm, true_norm(matrix), 1e-6)
    assert_close(gradient.weight, pullback(np.float32(true_gradient(matrix)))[0], 1e-4)
    assert not gradient.bias.any()


def test_large_image_against_its_fourier_transform():
    layer = eqx.nn.Conv2d(4, 4, 3, padding=1, padding_mode="CIRCULAR", key=KEY)
    blocks = np.fft.fft2(np.asarray(layer.weight, float), (64, 64)).transpose(2, 3, 0, 1)
    like = jax.ShapeDtypeStruct((4, 64, 64), jnp.float32)
    assert_close(operator_norm(layer, like, key=KEY), true_norm(blocks).max(), 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_closed_over_matrix_at_any_rank_and_scale(dtype):
    matrix, direction = gaussian(2, 7, 4, dtype=dtype)

    def norm(matrix):
        return operator_norm(lambda x: matrix @ x + 1, np.zeros(4, dtype), key=KEY)

    both = jax.jit(jax.vmap(jax.value_and_grad(norm)))
    rank_one = np.outer(matrix[:, 0], matrix[0])
    matrices = np.stack([matrix, matrix * 1e-30, matrix * 1e30, rank_one, np.eye(7, 4), 0 * matrix])
    values, gradients = both(np.concatenate([matrices, [np.nan * matrix]]).astype(dtype))
    np.testing.assert_allclose(values, [*true_norm(matrices), np.nan], rtol=1e-6)
    np.testing.assert_allclose(gradients[:4], true_gradient(matrices[:4]), atol=1e-5)
    assert not gradients[5].any() and np.isnan(gradients[6]).all()
    ours = jax.jit(lambda x: curvature(norm, x, direction))(matrix)
    np.testing.assert_allclose(ours, true_curvature(matrix, direction), atol=1e-4)


def test_more_steps_than_the_rank_do_no_harm():
    factors = gaussian(2, 1000, 12, 3)
    matrices = factors[0] @ factors[1].mT

    def norm(matrix):
        return operator_norm(lambda x: matrix @ x, np.zeros(12), key=KEY)

    values, gradients = jax.vmap(jax.value_and_grad(norm))(matrices)
    np.testing.assert_allclose(values, true_norm(matrices), rtol=1e-6)
    np.testing.assert_allclose(gradients, true_gradient(matrices), atol=1e-4)


@pytest.mark.across_versions
def test_map_that_is_linear_only_over_the_reals_on_two_devices():
    matrices = gaussian(2, 20, 30, dtype="complex64")

    def norm(local):
        return operator_norm(lambda z: (local[0] @ z).real, np.zeros(30, "complex64"), key=KEY)[
            None
        ]

    mesh = mesh_of(batch=2)
    norms = jax.jit(jax.shard_map(norm, mesh=mesh, in_specs=P("batch"), out_specs=P("batch")))
    assert_close(norms(matrices), true_norm(np.block([matrices.real, matrices.imag])), 1e-6)


@pytest.mark.filterwarnings("error:The norm may be wrong")
def test_map_that_splits_its_input_between_devices():
    matrix = gaussian(6, 8)
    mesh = mesh_of(columns=2)

    @jax.shard_map(mesh=mesh, in_specs=(P(None, "columns"), P("columns")), out_specs=P())
    def product(weight, x):
        return jax.lax.psum(weight @ x, "columns")

    def norm(weight):
        return operator_norm(lambda x: product(weight, x), np.zeros(8, "float32"), key=KEY)

    value, gradient = jax.jit(jax.value_and_grad(norm))(matrix)
    assert_close(value, true_norm(matrix), 1e-6)
    np.testing.assert_allclose(gradient, true_gradient(matrix), atol=1e-4)


def norms_of_shards(product, shards):
    def norm(shard):
        return operator_norm(lambda x: product(shard, x), np.zeros(4, "float32"), key=KEY)[None]

    return jax.shard_map(norm, mesh=mesh_of(), in_specs=P("batch"), out_specs=P("batch"))(shards)


@pytest.mark.parametrize(
    "collective",
    [
        lambda y: jax.lax.psum(y, "batch"),
        lambda y: jax.lax.all_gather(y, "batch"),
        lambda y: jax.lax.ppermute(y, "batch", [(0, 1)]),
        lambda y: jax.lax.psum_scatter(y, "batch", tiled=True),
        lambda y: jax.lax.all_to_all(y, "batch", 0, 0, tiled=True),
    ],
)
@pytest.mark.across_versions
def test_collective_on_the_input_warns(collective):
    with pytest.warns(UserWarning, match="collective, such as `psum`, over 'batch'") as caught:
        jax.eval_shape(
            lambda w: norms_of_shards(lambda w, x: collective(w @ x), w), gaussian(16, 4)
        )
    assert [x.filename for x in caught] == [__file__]


@pytest.mark.filterwarnings("error:The norm may be wrong")
@pytest.mark.across_versions
def test_gathered_weight_is_quiet():
    product = jax.jit(lambda shard, x: jax.lax.all_gather(shard, "batch", tiled=True) @ x)
    matrix = gaussian(16, 4)
    norms = jax.jit(lambda shards: norms_of_shards(product, shards))(matrix)
    np.testing.assert_allclose(norms, true_norm(matrix), rtol=1e-6)


@pytest.mark.across_versions
def test_pytrees_and_real_to_complex_maps():
    def linear(x):
        return jnp.fft.fft(x["a"]), jnp.fft.fft(2 * x["b"])

    assert_close(operator_norm(linear, {"a": np.zeros(25), "b": np.zeros(9)}, key=KEY), 6, 1e-6)


@pytest.mark.parametrize(
    "function", [jnp.tanh, jax.nn.relu, jnp.floor, jnp.abs, lambda x: x * x, lambda x: x / x.sum()]
)
@pytest.mark.across_versions
def test_nonlinear_function_is_refused(function):
    with pytest.raises(ValueError, match="not linear"):
        operator_norm(function, np.zeros(3), key=KEY)


@pytest.mark.parametrize("example", [np.zeros(3, int), np.zeros(0), (3, 4)])
def test_bad_example_is_refused(example):
    with pytest.raises(ValueError, match="must hold real or complex floats"):
        operator_norm(lambda x: x, example, key=KEY)


def convolution(weight, stride, dilation, padding):
    return lambda x: jax.lax.conv_general_dilated(
        x[None], weight, stride, padding, rhs_dilation=dilation
    )


@pytest.mark.parametrize("seed", range(8))
def test_convolution_bound_holds_for_any_geometry(seed):
    rng, dtype = np.random.default_rng(seed), "complex64" if seed == 0 else "float32"
    window, stride, dilation, extra = rng.integers(1, 5, (4, 1 + seed % 2)).tolist()
    sizes = [k * d + more for k, d, more in zip(window, dilation, extra, strict=True)]
    weight = gaussian(*rng.integers(1, 4, 2), *window, dtype=dtype)
    x, norms = np.zeros((weight.shape[1], *sizes), dtype), []
    for left in 16, 17, 18:  # Full padding, at which the norm is largest, in several phases.
        function = convolution(weight, stride, dilation, [(left, 16)] * len(sizes))
        norms.append(
            true_norm(
                jax.vmap(function)(np.eye(x.size, dtype=dtype).reshape(-1, *x.shape)).reshape(
                    x.size, -1
                )
            )
        )
    bound = convolution_norm_bound(weight, sizes, stride=stride, dilation=dilation)
    assert max(norms) <= bound <= 1.3 * max(norms)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_convolution_bound_is_tight_on_images(stride, padding):
    weight, x = gaussian(6, 4, 3, 3), np.zeros((4, 32, 32), np.float32)
    norm = operator_norm(convolution(weight, [stride] * 2, None, padding), x, key=KEY)
    assert 1 <= convolution_norm_bound(weight, (32, 32), stride=stride) / norm <= 1.02


def test_convolution_bound_covers_the_frequencies_that_it_skips():
    """The response of two taps peaks at the sum of their sizes, at a frequency set by the phase."""
    weights = np.exp(1j * np.outer(np.linspace(0, 0.3, 50), [0, 1])).astype("complex64")
    bounds = jax.vmap(lambda w: convolution_norm_bound(w[None, None], (10**6,)))(weights)
    assert 2 <= bounds.min() <= bounds.max() <= 2.005


def test_convolution_bound_at_any_scale():
    both = jax.value_and_grad(lambda weight: convolution_norm_bound(weight, (5, 6), stride=2))
    weight = gaussian(2, 3, 3, 3)
    value, gradient = both(weight)
    for scale in np.float32([1e-30, 1e30]):
        assert_close(both(scale * weight), (scale * value, gradient))
    assert_close(both(0 * weight), (0, 0 * weight))
    assert all(np.isnan(x).all() for x in both(np.nan * weight))


@pytest.mark.parametrize(
    ("shape", "sizes", "options", "message"),
    [
        ((2, 3), (), {}, "out, in"),
        ((2, 3, 3, 3), (3, 8, 8), {}, "one size for each"),
        ((2, 3, 3), (8,), {"stride": (1, 1)}, "window has 1 axes"),
        ((2, 3, 3), (8,), {"dilation": 0}, "positive"),
    ],
)
def test_convolution_bound_refuses_bad_shapes(shape, sizes, options, message):
    with pytest.raises(ValueError, match=message):
        convolution_norm_bound(np.ones(shape), sizes, **options)
