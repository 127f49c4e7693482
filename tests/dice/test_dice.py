"""Dice's layouts, label maps, masks and hard inputs."""

import functools
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from gpulosses import binary_dice_loss, dice_loss, multiclass_generalized_dice_loss
from tests.compare import assert_close, in_float64
from tests.kernels import on_gpu
from tests.meshes import exchanged, mesh_of, put
from tests.platforms import as_on_a_gpu

rng = np.random.default_rng(0)
LOGITS, LABELS = np.float32(rng.normal(size=(2, 4, 5, 3))), rng.integers(3, size=(2, 4, 5))
ONE_HOT, KEPT = np.float32(np.eye(3)[LABELS]), rng.random(LABELS.shape) < 0.7


def test_label_maps_and_class_axis():
    first, hot = np.moveaxis(LOGITS, -1, 1), np.moveaxis(ONE_HOT, -1, 1)
    options = {"where": KEPT, "reduction": "none", "ignore_background": True}
    truth = dice_loss(LOGITS, ONE_HOT, axis=(0, 2), **options)
    for targets in hot, np.uint8(np.where(KEPT, LABELS, 255)):
        assert_close(dice_loss(first, targets, class_axis=1, axis=(0, -1), **options), truth, 1e-6)
    ours = multiclass_generalized_dice_loss(first, LABELS, class_axis=-3)
    assert_close(ours, multiclass_generalized_dice_loss(LOGITS, ONE_HOT), 1e-6)
    assert not dice_loss(hot, LABELS, class_axis=1, apply_softmax=False).any()


@pytest.mark.parametrize(
    ("shape", "dtype", "squared"),
    [
        ((2, 4, 5, 3), "float32", True),
        ((2, 13, 11, 3), "float32", False),  # A block takes its pixels in two steps.
        pytest.param((3, 3, 1, 1100), "bfloat16", True, marks=on_gpu),
        pytest.param((70, 31, 33, 4), "bfloat16", False, marks=on_gpu),
        pytest.param((3, 201, 203, 19), "bfloat16", False, marks=on_gpu),
        pytest.param((2, 99, 101, 150), "float32", False, marks=on_gpu),
    ],
    ids=str,
)
def test_kernel_takes_label_maps_masks_and_weights(shape, dtype, squared, mosaic):
    rng = np.random.default_rng(shape)
    logits, labels = rng.normal(size=shape).astype(dtype), rng.integers(shape[-1], size=shape[:-1])
    kept, weights = rng.random(labels.shape) < 0.7, np.arange(1, 1 + shape[0])
    kept.flat[-1], labels.flat[-1] = True, shape[-1] - 1

    def step(implementation, x, y):
        options = {"where": kept, "weights": weights, "ignore_background": True, "alpha": 0.3}
        loss = functools.partial(
            dice_loss, **options, squared=squared, implementation=implementation
        )
        return jax.value_and_grad(lambda x: jnp.sum(loss(x, y) ** 2))(x)

    truth = in_float64(functools.partial(step, "xla"), logits, np.eye(shape[-1])[labels])
    logits[~kept], labels = np.nan, np.where(kept, labels, -1).astype(np.min_scalar_type(shape[-1]))
    ours = jax.jit(functools.partial(step, mosaic))
    assert_close(ours(logits, labels), truth, 1e-5 if dtype == "float32" else 8e-3)
    assert np.isnan(ours(logits, labels + 1)[0])  # One label is now beyond the classes.


def test_two_kernels_take_them_too(mosaic, two_passes):
    test_kernel_takes_label_maps_masks_and_weights((2, 4, 5, 3), "float32", True, mosaic)


@pytest.mark.across_versions
@pytest.mark.parametrize(
    ("classes", "class_axis", "platform"),
    [(2, 1, as_on_a_gpu), (2, -1, as_on_a_gpu), (19, 1, as_on_a_gpu), (19, -1, nullcontext)],
)
def test_each_softmax_keeps_relative_precision(classes, class_axis, platform):
    """One pixel an example, from unsure to confident, where `x - max(x)` is not exact."""
    rng = np.random.default_rng(classes)
    logits = rng.normal(size=(60, 1, classes)) - 20
    logits[:, 0, 1] += np.linspace(0, 70, 60)
    logits = np.float32(logits + rng.choice([-1e3, 0, 0, 0, 20, 1e3], (60, 1, 1)))
    logits[0, 0, 0], logits[1, 0, :2] = -np.inf, logits[1].max() + 1

    @jax.jit
    def step(x):
        x = jnp.moveaxis(x, -1, class_axis)
        loss = functools.partial(dice_loss, class_axis=class_axis, reduction="none", alpha=0.25)
        losses, pullback = jax.vjp(lambda x: loss(x, np.ones((60, 1), int)), x)
        return losses, jnp.moveaxis(*pullback(jnp.ones_like(losses)), class_axis, -1)[:, 0]

    x = np.float64(logits[:, 0])
    p, y = np.exp(x - x.max(1, keepdims=True)), np.eye(classes)[1]
    p /= p.sum(1, keepdims=True)
    errors = np.where(y, p @ (1 - y)[:, None] / 2, p / 4)
    totals = errors + p * y + 1
    d_p = np.where(y, -(totals + errors) / 2, (totals - errors) / 4) / totals**2
    gradient = p * np.einsum("nk,nck->nc", p, d_p[:, :, None] - d_p[:, None])
    with platform():
        losses, ours = step(logits)
    np.testing.assert_allclose(losses, errors / totals, 1e-6)
    # The other classes' gradients are differences, which may cancel unless class 1 dominates.
    np.testing.assert_allclose(ours[:, 1], gradient[:, 1], 1e-6)
    np.testing.assert_allclose(ours[20:], gradient[20:], 1e-6)

    logits[:4], logits[1:3, 0, :2], logits[3, 0, 1] = -np.inf, np.inf, 0
    logits[2, 0, -1] = np.nan
    losses, ours = step(logits)
    assert np.isnan(losses[0:3:2]).all() and np.isnan(ours[0:3:2]).all()
    np.testing.assert_allclose(losses[1, :2], [1 / 9, 1 / 7], 1e-6)
    assert np.isfinite(ours[1]).all() and not losses[3].any() and not ours[3].any()


@pytest.mark.across_versions
def test_classes_on_several_devices():
    mesh, args = mesh_of(jax.sharding.AxisType.Explicit, c=2), (LOGITS[..., :2], ONE_HOT[..., :2])
    sharded = put(mesh, [jax.P(None, None, None, "c")] * 2, args)
    with jax.set_mesh(mesh):
        losses = dice_loss(*sharded)
    assert_close(losses, dice_loss(*args), 1e-6)


def test_a_sharded_width_is_not_gathered():
    args = put(mesh_of(b=2, w=2), [jax.P("b", None, "w")] * 2, [LOGITS[:, :, :4], LABELS[:, :, :4]])
    step = jax.jit(jax.grad(lambda *args: dice_loss(*args).sum()))
    assert {kind for kind, _ in exchanged(step.lower(*args).compile())} == {"all-reduce"}


def test_no_classes():
    empty = np.zeros((2, 3, 0))
    np.testing.assert_array_equal(dice_loss(empty, empty, reduction="sum"), [0, 0])


def test_label_outside_the_classes():
    step = jax.jit(jax.value_and_grad(lambda x, labels: dice_loss(x, labels).sum()))
    for label in -1, 3:
        labels = LABELS.copy()
        labels[0, 0, 0] = label
        value, gradient = jax.device_get(step(LOGITS, labels))
        assert np.isnan(value) and np.isnan(gradient[0]).all() and np.isfinite(gradient[1]).all()


def test_bad_mask_entry():
    where = np.float32([[1, 0, -1], [0, 0, np.nan], [1, 0, 1]])
    losses = binary_dice_loss(np.zeros((3, 3)), np.eye(3, dtype=bool), where=where)
    assert np.isnan(losses).tolist() == [True, True, False]


def test_mistakes_raise():
    for targets in np.float32(LABELS), LABELS[:, :3], LABELS[..., None]:
        with pytest.raises(ValueError, match="one shape"):
            dice_loss(LOGITS, targets)
    with pytest.raises(ValueError, match="one shape"):
        binary_dice_loss(LOGITS, LABELS)
    with pytest.raises(ValueError, match="class_axis=4"):
        dice_loss(LOGITS, ONE_HOT, class_axis=4)
    with pytest.raises(ValueError, match="sum to 1"):
        dice_loss(0.9 * ONE_HOT, LABELS, apply_softmax=False)


def test_squared_is_least_at_a_soft_target():
    p = np.linspace(0, 1, 11, dtype=np.float32)[:, None, None]
    losses = dice_loss(p, np.full_like(p, 0.6), apply_softmax=False, squared=True, alpha=0.2)
    assert np.argmin(losses) == 6 and losses[6] < 1e-14


def test_empty_mask_without_smoothing():
    """The loss is 1 at any logit. It is scaled, as for training in float16."""
    logits = np.float32([[-45] * 4, [-85] * 4])
    losses, pullback = jax.vjp(lambda x: binary_dice_loss(x, 0 * logits, smooth=0.0), logits)
    assert_close((losses, pullback(np.float32([1, 2**15]))), (np.ones(2), 0 * logits), 0)


def test_probabilities_from_a_half_precision_softmax():
    """Under `jit`, they can exceed 1 as well as miss a sum of 1, and may be cast to float32."""
    p, y = np.float32([[[1.003, 0], [0.5, 0.496], [0.5, 0.51]]]), np.float32([[[1, 0]] * 3])
    losses = dice_loss(p, y, apply_softmax=False, reduction="none")
    assert_close(losses, [np.array([[0.5 / 3.5, 0.503 / 1.503]])], 1e-6)


def test_absent_class_weighs_as_the_rarest():
    labels = np.repeat([[0, 1]], [12, 4], axis=1)
    loss = multiclass_generalized_dice_loss(50 * np.eye(3)[1 - labels], labels, smooth=0.0)
    assert_close(loss, (1 + 9 + 9) / 19, 1e-6)


def test_masked_probabilities_pass_checkify_and_export():
    def loss(p, labels, kept):
        binary = binary_dice_loss(p[..., 0], labels == 0, where=kept, smooth=0.0, squared=True)
        return jnp.sum(binary + dice_loss(p, labels, where=kept, smooth=0.0, apply_softmax=False))

    step, args = jax.value_and_grad(loss), (ONE_HOT, np.int32(LABELS), KEPT)
    jax.jit(checkify.checkify(step, checkify.all_checks))(*args)[0].throw()
    jax.export.export(jax.jit(step))(*jax.export.symbolic_args_specs(args, "batch, ..."))
