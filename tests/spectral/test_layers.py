"""The Equinox layers that normalise their weights."""

import io
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gpulosses import nn
from tests.compare import assert_close
from tests.meshes import AXIS_TYPES, mesh_of, put
from tests.spectral.matrices import gaussian, true_norm
from tests.spectral.test_operator_norm import IMAGE, KEY, dense, with_weight

pytestmark = pytest.mark.across_versions

DATA = Path(__file__).parents[1] / "data"
running = eqx.nn.make_with_state(nn.RunningSpectralNorm)

LAYERS = {
    "linear": (lambda key, **kw: eqx.nn.Linear(8, 3, key=key, **kw), IMAGE[0, 0]),
    "convolution": (lambda key, **kw: eqx.nn.Conv2d(2, 3, 3, 2, 1, key=key, **kw), IMAGE),
}


@pytest.mark.parametrize(("make", "x"), LAYERS.values(), ids=LAYERS)
def test_layer_is_right_from_the_first_call(make, x):
    plain = make(KEY)
    layer, batch = nn.SpectralNorm(plain, key=KEY), np.stack([x, 2 * x])
    expected = with_weight(plain, plain.weight / np.float32(true_norm(dense(plain, x))))
    for mode in layer, eqx.nn.inference_mode(layer):
        assert_close(jax.vmap(mode)(batch), jax.vmap(expected)(batch), 1e-5)
    half = nn.SpectralNorm(make(KEY, dtype=jnp.bfloat16), key=KEY)
    assert jax.eval_shape(lambda x: half(x), x.astype(jnp.bfloat16)).dtype == jnp.bfloat16


@pytest.mark.parametrize(("make", "x"), LAYERS.values(), ids=LAYERS)
@pytest.mark.slow
def test_layer_trains_from_zero_weights(make, x):
    layer = nn.SpectralNorm(with_weight(make(KEY), 0 * make(KEY).weight), key=KEY)
    gradient = eqx.filter_jit(eqx.filter_grad(lambda layer: jnp.sum((layer(x) - 1) ** 2)))
    for _ in range(2):
        layer = eqx.apply_updates(layer, jax.tree.map(lambda g: -0.01 * g, gradient(layer)))
        assert_close(true_norm(dense(layer.normalized(x), x)), 1, 1e-5)


def saved_model(key):
    """The model in `data/spectral_norm_of_format_1.eqx`. With two steps, its seed matters."""
    convolution, linear = (make(key) for make, _ in reversed(LAYERS.values()))
    return [nn.SpectralNorm(convolution, key=key, num_steps=2), nn.SpectralNorm(linear)]


@pytest.mark.parametrize("build", [lambda f, key: f(key), eqx.filter_eval_shape])
def test_checkpoint_of_format_1_opens_whole(build):
    """The file ends with that release's outputs."""
    like = build(saved_model, jax.random.key(1)), [jnp.zeros((3, 5, 4)), jnp.zeros(3)]
    model, outputs = eqx.tree_deserialise_leaves(DATA / "spectral_norm_of_format_1.eqx", like)
    assert_close([model[0](IMAGE), model[1](IMAGE[0, 0])], outputs, 1e-5)
    saved = io.BytesIO()
    eqx.tree_serialise_leaves(saved, model)
    assert eqx.tree_equal(eqx.tree_deserialise_leaves(io.BytesIO(saved.getvalue()), like[0]), model)


def test_layer_trains_in_the_usual_loops():
    def loss(model):
        return jnp.mean((model(IMAGE) - 1) ** 2)

    model, optimiser = saved_model(KEY)[0], optax.adamw(0.01)
    gradient = eqx.filter_jit(eqx.filter_grad(loss))(model)
    parameters = eqx.filter(model, eqx.is_array)
    with jax.numpy_dtype_promotion("standard"):
        updates, _ = optimiser.update(gradient, optimiser.init(parameters), parameters)
    assert loss(eqx.apply_updates(model, updates)) < loss(model)
    assert_close(jax.grad(loss)(model).layer.bias, gradient.layer.bias)


def test_bad_layers():
    with pytest.raises(ValueError, match="not a MLP"):
        nn.SpectralNorm(eqx.nn.MLP(2, 2, 2, 1, key=KEY))
    with pytest.raises(ValueError, match="needs `key`"):
        nn.SpectralNorm(eqx.nn.Conv1d(1, 1, 1, key=KEY))
    convolution = LAYERS["convolution"][0](KEY)
    with pytest.raises(ValueError, match="one input of the layer"):
        running(convolution, IMAGE[None], key=KEY)
    layer, state = eqx.filter_eval_shape(running, convolution, IMAGE, key=KEY)
    with pytest.raises(ValueError, match=r"the norm is for inputs of shape \(2, 9, 8\)"):
        layer(IMAGE[:, 1:], state)


def test_embeddings():
    plain, index = eqx.nn.Embedding(7, 3, key=KEY), jnp.array(4)
    layer, state = running(plain, index, key=KEY)
    rows = [nn.SpectralNorm(plain)(index), layer(index, state)[0]]
    assert_close(rows, [np.asarray(plain.weight[4]) / true_norm(plain.weight)] * 2, 1e-5)


TRANSPOSED = lambda key: eqx.nn.ConvTranspose2d(2, 1, 3, stride=2, key=key), IMAGE


@eqx.filter_jit
def advance(layer, state, x):
    return layer(x, state)


@pytest.mark.parametrize(("make", "x"), [*LAYERS.values(), TRANSPOSED])
def test_running_layer_starts_with_the_true_norm_and_its_gradient(make, x):
    layer, state = running(make(KEY), x, key=KEY)

    def exact(plain):
        return with_weight(plain, plain.weight / jnp.linalg.norm(dense(plain, x), 2))(x)

    def ours(plain):
        return eqx.tree_at(lambda layer: layer.layer, layer, plain).normalized(state)(x)

    def with_gradient(call):
        return eqx.filter_jit(eqx.filter_value_and_grad(lambda y: jnp.sum(call(y) ** 3)))(make(KEY))

    assert_close(*(jax.tree.leaves(with_gradient(call)) for call in (ours, exact)), 1e-3)


def test_running_layer_survives_any_weight_and_finds_a_hidden_direction():
    """The second direction is exactly orthogonal to the first, so plain steps never find it."""
    x, weight = np.ones(50, np.float32), np.diag(np.float32([1.0] + [0.5] * 49))
    plain = eqx.nn.Linear(50, 50, use_bias=False, key=KEY)
    layer, state = running(with_weight(plain, weight), x, key=KEY)
    for factor in 0, np.nan, 1e-30, 1e30:
        scaled = eqx.tree_at(lambda layer: layer.layer.weight, layer, factor * weight)
        y, state = advance(scaled, state, x)
        np.testing.assert_allclose(y, weight @ x * (factor if not factor > 0 else 1), rtol=1e-5)
    weight[7, 7] = 1.2
    layer = eqx.tree_at(lambda layer: layer.layer.weight, layer, weight)
    for _ in range(8):
        y, state = advance(layer, state, x)
    assert 1 <= y[7] < 1.01


@pytest.mark.slow
def test_running_layer_that_starts_at_zero_trains_in_a_sequential():
    plain, batch = LAYERS["convolution"][0](KEY), gaussian(4, *IMAGE.shape)
    model, state = eqx.nn.make_with_state(eqx.nn.Sequential)(
        [nn.RunningSpectralNorm(with_weight(plain, 0 * plain.weight), IMAGE, key=KEY, num_steps=3)]
    )

    def loss(model, state):
        outputs, state = jax.vmap(model, (0, None), (0, None))(batch, state)
        return jnp.mean((outputs - batch[:, :1, ::2, ::2]) ** 2), state

    step, losses = eqx.filter_jit(eqx.filter_value_and_grad(loss, has_aux=True)), []
    for _ in range(20):
        (value, state), gradient = step(model, state)
        model = eqx.apply_updates(model, jax.tree.map(lambda x: -0.05 * x, gradient))
        losses.append(value)
    assert losses[-1] < 0.7 * losses[0]
    assert 0.999 < true_norm(dense(model[0].normalized(state), IMAGE)) < 1.02


def saved_running_layer(key):
    """The layer in `data/running_spectral_norm_of_format_1.eqx`, which ends with its output."""
    return running(LAYERS["convolution"][0](key), IMAGE, key=key, num_vectors=2)


def test_running_checkpoint_of_format_1_opens_whole_and_is_frozen_in_inference():
    like = eqx.filter_eval_shape(saved_running_layer, KEY), jnp.zeros((3, 5, 4))
    path = DATA / "running_spectral_norm_of_format_1.eqx"
    (layer, state), output = eqx.tree_deserialise_leaves(path, like)
    frozen_output, frozen = advance(eqx.nn.inference_mode(layer), state, IMAGE)
    training_output, advanced = advance(layer, state, IMAGE)
    assert_close([frozen_output, training_output], [output] * 2, 1e-5)
    assert eqx.tree_equal(frozen, state) and not eqx.tree_equal(advanced, state)


def test_running_layer_in_half_precision():
    plain, x = LAYERS["convolution"][0](KEY, dtype=jnp.bfloat16), IMAGE.astype(jnp.bfloat16)
    layer, state = running(plain, x, key=KEY)
    assert advance(layer, state, x)[0].dtype == jnp.bfloat16
    widened = jax.tree.map(np.float32, layer.normalized(state))
    assert_close(true_norm(dense(widened, IMAGE)), 1, 5e-3)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_running_layer_with_a_sharded_weight(axis_type):
    x = gaussian(8)
    layer, state = running(eqx.nn.Linear(8, 4, use_bias=False, key=KEY), x, key=KEY, num_steps=2)

    @jax.jit
    @jax.value_and_grad
    def step(weight):
        own = eqx.tree_at(lambda layer: layer.layer.weight, layer, weight)
        return jnp.sum(own.normalized(state).weight ** 3)

    weight = layer.layer.weight
    assert_close(step(*put(mesh_of(axis_type), [jax.P("batch")], [weight])), step(weight))
