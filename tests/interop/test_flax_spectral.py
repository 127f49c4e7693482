"""The Flax NNX layer, and `lipschitz_bound` of NNX models."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpulosses
from gpulosses import lipschitz_bound
from tests.compare import assert_close
from tests.spectral.matrices import gaussian, true_norm
from tests.spectral.test_lipschitz_bound import VECTOR, check_warns
from tests.spectral.test_operator_norm import IMAGE, KEY

pytestmark = [pytest.mark.across_versions, pytest.mark.usefixtures("usual_promotion")]

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

LAYERS = {
    "linear": lambda rngs: nnx.Linear(2, 3, rngs=rngs),
    "masked": lambda rngs: nnx.Conv(2, 3, (3, 3), mask=gaussian(3, 3, 2, 3) > 0, rngs=rngs),
    "transposed": lambda rngs: nnx.ConvTranspose(2, 1, (3, 3), 2, rngs=rngs),
}


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_layer_trains_freezes_and_is_restored(make):
    batch = gaussian(4, 5, 6, 2)

    def build():
        return gpulosses.nnx.SpectralNorm(make(nnx.Rngs(0)), batch, rngs=nnx.Rngs(1))

    @nnx.jit
    def step(layer):
        value, gradient = nnx.value_and_grad(lambda f: jnp.mean((f(batch) - 1) ** 2))(layer)
        nnx.update(
            layer, jax.tree.map(lambda x, y: x - 0.02 * y, nnx.state(layer, nnx.Param), gradient)
        )
        return value

    def norm():
        return true_norm(jax.jacfwd(layer.normalized())(batch[:1]).reshape(-1, batch[0].size))

    layer = build()
    kernel, vectors = layer.layer.kernel[...], layer.vectors[...]
    assert_close(norm(), 1, 1e-5)
    assert layer.layer.kernel[...] is kernel
    losses = [step(layer) for _ in range(10)]
    assert losses[-1] < losses[0] and 0.999 < norm() < 1.02
    assert not np.array_equal(layer.vectors[...], vectors)

    saved = jax.tree.map(np.asarray, nnx.to_pure_dict(nnx.state(layer)))
    assert saved.keys() == {"layer", "vectors"}
    structure, state = nnx.split(nnx.eval_shape(build))
    nnx.replace_by_pure_dict(state, jax.tree.map(jnp.asarray, saved))
    restored = nnx.merge(structure, state)
    restored.eval()
    assert_close(restored(batch), layer(batch))
    np.testing.assert_array_equal(restored.vectors[...], saved["vectors"])


def test_convolution_that_computes_in_half_precision():
    options = {"dtype": jnp.bfloat16, "preferred_element_type": jnp.bfloat16, "rngs": nnx.Rngs(0)}
    layer = gpulosses.nnx.SpectralNorm(nnx.Conv(8, 2, 1, **options), IMAGE, rngs=nnx.Rngs(0))
    assert layer(IMAGE).dtype == jnp.bfloat16
    assert_close(true_norm(layer.normalized().kernel[0]), 1, 1e-5)


def test_embedding():
    plain, indices = nnx.Embed(7, 3, rngs=nnx.Rngs(0)), np.array([4, 0])
    layer, table = (
        gpulosses.nnx.SpectralNorm(plain, indices, rngs=nnx.Rngs(0)),
        plain.embedding[...],
    )
    assert_close(layer(indices), table[indices] / true_norm(table), 1e-5)


def test_bad_layers():
    rngs = nnx.Rngs(0)
    for layer, reason in [
        (eqx.nn.Linear(2, 2, key=KEY), "must be an NNX"),
        (nnx.LoRALinear(2, 2, lora_rank=1, rngs=rngs), "`__call__` of its own"),
        (nnx.Conv(2, 1, (3, 3), rngs=rngs), "2 spatial axes and 2 features"),
    ]:
        with pytest.raises(ValueError, match=reason):
            gpulosses.nnx.SpectralNorm(layer, IMAGE, rngs=rngs)
    with pytest.raises(ValueError, match=r"use `gpulosses.nnx.SpectralNorm`"):
        gpulosses.nn.SpectralNorm(nnx.Conv(1, 1, 1, rngs=rngs))


def test_a_product_that_may_be_no_bound_comes_with_a_warning():
    rngs = nnx.Rngs(0)
    check_warns(nnx.LoRALinear(3, 3, lora_rank=1, rngs=rngs), None, "LoRALinear")
    check_warns(nnx.GRUCell(3, 3, rngs=rngs), None, "GRUCell")
    check_warns(nnx.Embed(3, 3, rngs=rngs), None, "Embed")
    check_warns(nnx.Embed(3, 3, rngs=rngs), np.arange(2), "indices")
    normalized = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.LayerNorm(3, rngs=rngs))
    check_warns(normalized, VECTOR, "`rsqrt`")


def test_models_are_followed_and_left_as_they_were():
    rngs, images = nnx.Rngs(0), gaussian(2, 5, 4, 3)
    convolution, lora = (
        nnx.Conv(3, 3, (3, 3), rngs=rngs),
        nnx.LoRALinear(3, 2, lora_rank=1, rngs=rngs),
    )
    normalized = gpulosses.nnx.SpectralNorm(nnx.Linear(2, 2, rngs=rngs), images, rngs=rngs)
    model = nnx.Sequential(convolution, nnx.Dropout(0.5, rngs=rngs), lora, nnx.silu, normalized)
    before = jax.tree.leaves(model)
    norm = true_norm(jax.jacfwd(convolution)(images[0]).reshape(60, 60))
    expected = norm * 2 * true_norm(lora.kernel[...]) * 1.09984
    assert_close(lipschitz_bound(model, images, key=KEY), expected, 1e-4)
    assert all(x is y for x, y in zip(before, jax.tree.leaves(model), strict=True))
    gradient = nnx.jit(nnx.grad(lambda model: lipschitz_bound(model, images, key=KEY)))(model)
    kernel = gradient["layers"][0]["kernel"][...]
    assert_close(jnp.vdot(kernel, convolution.kernel[...]), expected, 1e-3)  # Of degree 1 in it.
