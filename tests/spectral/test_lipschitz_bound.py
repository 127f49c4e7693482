"""`lipschitz_bound` is a bound, or says that it may not be."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gpulosses import lipschitz_bound, nn
from gpulosses._spectral import layer_norms
from tests.compare import assert_close
from tests.spectral.matrices import gaussian, true_gradient, true_norm
from tests.spectral.test_operator_norm import IMAGE, KEY, dense

pytestmark = [
    pytest.mark.across_versions,
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.usefixtures("usual_promotion"),
]

VECTOR = gaussian(3)


def test_bound_of_matrices():
    model = eqx.nn.MLP(3, 2, 5, 3, key=KEY)
    weights = [layer.weight for layer in model.layers]
    product = np.prod([true_norm(weight) for weight in weights])
    bound, gradient = eqx.filter_value_and_grad(lipschitz_bound)(model)
    assert_close(bound, product, 1e-6)
    assert_close(
        [layer.weight for layer in gradient.layers],
        [product / true_norm(weight) * true_gradient(weight) for weight in weights],
    )
    tree = {"kernel": np.asarray(weights[0], float), "bias": np.zeros((1, 5)), "steps": 3}
    assert_close(lipschitz_bound(tree), true_norm(weights[0]), 1e-6)
    pool, spike = (
        eqx.nn.MaxPool2d(3),
        np.pad(np.ones((1, 1, 1), np.float32), [(0, 0), (2, 2), (2, 2)]),
    )
    assert_close(lipschitz_bound(pool), true_norm(dense(pool, spike)), 1e-6)
    assert (lipschitz_bound(pool) * jnp.bfloat16(1)).dtype == jnp.float32


def test_bound_of_a_convolutional_model():
    first, second = eqx.nn.Conv2d(2, 3, 3, stride=2, key=KEY), eqx.nn.Conv2d(3, 1, 2, key=KEY)
    head = nn.SpectralNorm(eqx.nn.Linear(6, 2, key=KEY))
    steep, flatten = eqx.nn.Lambda(eqx.nn.PReLU(-2.0)), eqx.nn.Lambda(jnp.ravel)
    model = eqx.nn.Sequential([first, steep, second, flatten, head])
    expected = 2 * true_norm(dense(first, IMAGE)) * true_norm(dense(second, first(IMAGE)))
    assert_close(lipschitz_bound(model, IMAGE, key=KEY), expected, 1e-5)
    with pytest.raises(ValueError, match=r"`model.layers\[0\]` is a convolution.*`example_input`"):
        lipschitz_bound(model)
    assert_close(lipschitz_bound(model, IMAGE), expected, 1e-5)
    unknown = eqx.nn.Sequential([*model, eqx.nn.Lambda(jnp.exp)])
    with pytest.warns(UserWarning, match=r"may not be a bound.*`exp` .*Sequential"):
        assert_close(lipschitz_bound(unknown, IMAGE, key=KEY), expected, 1e-5)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: {"kernel": np.ones((3, 3, 2, 2))}, "understate"),
        (lambda: [eqx.nn.LayerNorm(3)], "LayerNorm.*depends on the input"),
        (lambda: eqx.nn.MultiheadAttention(1, 2, key=KEY), "multiplies inputs"),
        (lambda: [np.ones((2, 2), bool)], "dtype bool"),
        (lambda: [np.ones(3)], "no matrix"),
    ],
)
def test_bound_is_refused_with_the_reason(make, reason):
    with pytest.raises(ValueError, match=reason):
        lipschitz_bound(make())


NAMES = """celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu relu6
selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus tanh"""
ACTIVATIONS = {name: getattr(jax.nn, name) for name in NAMES.split()} | {
    "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
    "steep elu": lambda x: jax.nn.elu(x, 3.0),
    "by hand": lambda x: jnp.where(x > 0, x, x * -2.0),
    "leaky by maximum": lambda x: jnp.maximum(0.2 * x, x),
    "silu by hand": lambda x: jax.nn.sigmoid(x) * x,
    "clip": lambda x: jnp.clip(3 * x, -1, 1),
}


@pytest.mark.parametrize("function", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_an_activation_counts_its_steepest_slope(function):
    points = np.r_[np.linspace(-8, 8, 16001), 1e3].astype(np.float32)
    steepest = np.abs(jax.jit(jax.vmap(jax.grad(function)))(points)).max()
    for dtype, tolerance in ("float32", 2e-3), ("bfloat16", 1e-2):
        like = jax.ShapeDtypeStruct((2, 3), dtype)
        assert_close(lipschitz_bound(jax.vmap(function), like), steepest, tolerance)


WEIGHTS = gaussian(4, 3, 3)
NORMS = true_norm(WEIGHTS)
CIRCULAR = eqx.nn.Conv2d(2, 3, 3, padding=1, padding_mode="CIRCULAR", key=KEY)


def scanned(x):
    return lax.scan(lambda x, w: (jnp.tanh(w @ x), None), x, WEIGHTS, reverse=True)[0]


def max_min(x):
    a, b = jnp.split(x, 2)
    return jnp.stack([jnp.maximum(a, b), jnp.minimum(b, a)])


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: x + WEIGHTS[0] @ x, VECTOR, 1 + NORMS[0]),
        (lambda x: (x @ WEIGHTS[0], x @ WEIGHTS[1]), VECTOR, np.hypot(*NORMS[:2])),
        (jax.checkpoint(scanned), VECTOR, NORMS.prod()),
        (lambda x: lax.map(lambda y: 2 * y, x.astype("float16")[None]), VECTOR, 2),
        (lambda x: lax.fori_loop(0, 3, lambda _, x: WEIGHTS[0] @ x, x), VECTOR, NORMS[0] ** 3),
        (lambda x: jnp.einsum("bij,bj->bi", WEIGHTS, x), WEIGHTS[:, 0], NORMS.max()),
        (lambda x: (x + WEIGHTS[1]) / np.float32([2, -0.5, 1]), VECTOR, 2 * 3**0.5),
        (lambda x: x["a"].mean() + 1, {"a": VECTOR, "unused": 3}, 3**-0.5),
        (lambda x: x[np.array([0, 0, 2])], VECTOR, 2**0.5),
        (lambda x: jnp.split(x, 2), WEIGHTS, 1),
        (lambda x: (x, x[1:]), VECTOR, 2**0.5),
        (max_min, WEIGHTS, 1),
        (lambda x: lax.fori_loop(0, 200, lambda _, x: jnp.roll(x, 1), x), VECTOR, 1),
        (jax.vmap(jax.nn.softmax), WEIGHTS[0], 0.5),
        (lambda x: jax.nn.log_softmax(x, 0), WEIGHTS, 2),
        (eqx.nn.Pool(0.0, lax.add, 2, 2, 2), IMAGE, 2),
        (eqx.nn.AvgPool2d(2, 2), IMAGE, 0.5),
        (eqx.nn.MaxPool2d(3, 2), IMAGE, 2),
        (eqx.Partial(eqx.nn.Dropout(0.75), key=KEY), VECTOR, 4),
        (CIRCULAR, IMAGE, true_norm(dense(CIRCULAR, IMAGE))),
    ],
)
def test_gains_along_the_computation(function, x, expected):
    assert_close(lipschitz_bound(function, x, key=KEY), expected, 1e-5)


def random_block(rng, depth):
    """A function from one image to another of its shape."""
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    if depth == 0:
        weight, kernel, scale = normal((4, 4)) / 2, normal((2, 2, 3, 3)) / 3, normal((2, 1, 1))
        choices = [
            lambda x: x @ weight + 1,
            lambda x: lax.conv(
                jnp.pad(x, [(0, 0), (1, 1), (1, 1)], "reflect")[None], kernel, (1, 1), "VALID"
            )[0],
            lambda x: lax.conv_transpose(
                x[None, :, ::2, ::2], kernel, (2, 2), "SAME", None, ("NCHW", "OIHW", "NCHW")
            )[0],
            lambda x: jnp.repeat(x[:, ::2] * scale, 2, axis=1),
            lambda x: jnp.sort(x, axis=0) + x.max(1, keepdims=True) - x.mean(),
            lambda x: jnp.cumsum(x.mT, axis=1),
            lambda x: max_min(x)[:, 0],
            lambda x: eqx.nn.MaxPool2d(3, padding=1)(x),
            rng.choice(list(ACTIVATIONS.values())),
        ]
        return rng.choice(choices)
    f, g = (random_block(rng, rng.integers(depth)) for _ in range(2))
    choices = [
        lambda x: f(g(x)),
        lambda x: f(x) - g(x),
        lambda x: jnp.maximum(f(x), g(x)),
        lambda x: jnp.concatenate([f(x)[:1], g(x)[:1]]),
        lambda x: lax.scan(lambda x, _: (f(x), g(x)), x, length=2)[1].sum(0),
        lambda x: lax.cond(depth > 1, f, g, x),
    ]
    return rng.choice(choices)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_random_architectures_against_their_jacobians(seed):
    rng = np.random.default_rng(seed)
    model, points = random_block(rng, 1 + seed % 3), gaussian(64, 2, 4, 4)
    largest = true_norm(jax.jit(jax.vmap(jax.jacfwd(model)))(points).reshape(-1, 32, 32)).max()
    bound = jax.jit(lambda: lipschitz_bound(model, points[0], key=KEY))()
    assert largest <= bound * (1 + 1e-5) <= 50 * largest


@pytest.mark.slow
def test_a_large_convolution_is_not_understated():
    layer = eqx.nn.Conv1d(1, 1, 2, use_bias=False, key=KEY)
    layer = eqx.tree_at(lambda layer: layer.weight, layer, jnp.ones((1, 1, 2)))
    assert 2 <= lipschitz_bound(layer, np.zeros((1, 5000), np.float32), key=KEY) < 2.02


def test_mlps_count_each_use_of_a_learnt_activation():
    options = [{"scan": True}] if "scan" in eqx.nn.MLP.__annotations__ else []
    for option in [{}, *options]:
        model = eqx.nn.MLP(3, 3, 3, 3, eqx.nn.PReLU(2.0), key=KEY, **option)
        weights = np.concatenate([layer.weight.reshape(-1, 3, 3) for layer in model.layers])
        both = eqx.filter_jit(eqx.filter_value_and_grad(lipschitz_bound))
        from_parts, traced = both(model), both(model, VECTOR)
        assert_close(traced[0], 8 * true_norm(weights).prod(), 1e-5)
        assert_close(*map(jax.tree.leaves, (from_parts, traced)), 1e-4)


def test_layers_of_one_shape_share_a_call(monkeypatch):
    sizes, batched = [], layer_norms._batched
    monkeypatch.setattr(layer_norms, "_batched", lambda *x: sizes.append(len(x[2])) or batched(*x))
    lipschitz_bound(eqx.nn.MLP(3, 3, 3, 3, key=KEY), VECTOR)
    assert sizes == [4]


def test_parts_between_layers_count_without_an_example():
    linear = eqx.nn.Linear(3, 3, key=KEY)
    for part, gain in [
        (eqx.nn.Pool(0.0, lax.add, 1, 4, 4), 2),
        (eqx.nn.Dropout(0.5), 2),
        (eqx.nn.Dropout(0.5, inference=True), 1),
        (eqx.nn.Lambda(jax.nn.hard_silu), 1.5),
        (eqx.nn.Lambda(jax.nn.sigmoid), 1),
    ]:
        bound = lipschitz_bound(eqx.nn.Sequential([linear, part]))
        assert_close(bound, gain * true_norm(linear.weight), 1e-5)


class Residual(eqx.Module):
    layer: eqx.nn.Linear

    def __call__(self, x, scale):
        return x + scale * self.layer(x)


def check_warns(model, x, reason):
    for _ in range(2):  # The second call is cached.
        with pytest.warns(UserWarning, match=reason) as caught:
            assert np.isfinite(lipschitz_bound(model, x))
        assert [warning.filename for warning in caught] == [__file__]


def test_a_product_that_may_be_no_bound_comes_with_a_warning():
    residual = Residual(eqx.nn.Linear(3, 3, key=KEY))
    check_warns(residual, None, "Residual, whose code")
    check_warns(residual, VECTOR, "failed with TypeError")
    check_warns({"kernel": WEIGHTS[0], "scale": VECTOR}, None, "scale.* counts as a bias")
    check_warns({"kernel": WEIGHTS[0], "positions": WEIGHTS[1]}, None, "positions")
    check_warns(residual, {"x": VECTOR, "mode": "eval"}, "failed with TypeError")
    check_warns([WEIGHTS[0]], VECTOR, "not callable")
    for function in jnp.cumsum, lambda x: jnp.concatenate([x, x[100:]]):
        check_warns([WEIGHTS[0], function], None, "unknown slope")
    check_warns(nn.SpectralNorm(CIRCULAR, key=KEY, num_steps=1), None, "too few steps")


def through_a_ref(x):
    ref = jax.new_ref(jnp.zeros(3))
    ref[...] = 10 * x
    return x + ref[...]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (eqx.nn.LayerNorm(3), "LayerNorm"),
        (lambda x: x * jnp.tanh(x), "`mul`"),
        (lambda x: 1 / x, "`div`"),
        (through_a_ref, "jax.Ref"),
        (lambda x: jnp.where(x > 1, x, 0), "`select_n`"),
        (lambda x: jax.nn.sigmoid(x[::-1]) * x, "`mul`"),
        (lambda x: jnp.tanh(1j * x), "`tanh`"),
        (lambda x: x.astype(int).astype(float), "`convert_element_type`"),
        (lambda x: x[x.argmax()], "`argmax`"),
        (lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x), "`gt`"),
        (lambda x: lax.while_loop(lambda x: x[0] < 1, lambda x: x + 1, x), "`while`"),
    ],
)
def test_what_has_no_bound_is_named(function, name):
    with pytest.raises(ValueError, match=name):
        lipschitz_bound(function, VECTOR)
