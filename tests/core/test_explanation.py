"""`explain` names each loss, the back end that it really gets, and the reason."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpulosses
from gpulosses._core import compat
from tests import catalogue, kernels
from tests.meshes import AXIS_TYPES, mesh_of

cross_entropy = gpulosses.softmax_cross_entropy_with_integer_labels


def floats(*shape, **options):
    return jax.ShapeDtypeStruct(shape, np.float32, **options)


@catalogue.every_loss_and_some_across_versions
def test_every_loss_is_listed_once_by_its_name(name):
    entry = catalogue.LOSSES[name]
    with jax.default_device(jax.devices("cpu")[0]):
        choices = gpulosses.explain(entry.loss, *entry.args)
    assert {(x.loss, x.backend) for x in choices} == {(name, "xla")}
    if entry.takes("implementation"):
        assert "no kernel" not in repr(choices)


@pytest.mark.across_versions
def test_each_call_gets_its_own_reason_and_line(kernel_support):
    @jax.jit
    def loss(x, labels):
        total = cross_entropy(x, labels).mean()
        total += cross_entropy(x[:, :10], labels).mean()
        total += cross_entropy(x, labels, implementation="xla").mean()
        total += cross_entropy(x, labels, where=x > 0).mean()
        total += gpulosses.sigmoid_focal_loss(x, 1.0, reduction="mean")
        total += gpulosses.sigmoid_focal_loss(jax.lax.stop_gradient(x), 1.0, reduction="mean")
        return total + gpulosses.huber_loss(x).mean()

    expected = [
        ("mosaic", "the cross-entropy kernel, on float32[1024, 4096]"),
        ("xla", "XLA is faster below 32,768 entries, and there are 10,240"),
        ("xla", 'implementation="xla"'),
        ("xla", "not of classes"),
        ("mosaic", "the elementwise kernel"),
        ("xla", "only with a gradient"),
        ("xla", "it has no kernel"),
    ]
    args, first_line = (
        (floats(1024, 4096), np.zeros(1024, np.int32)),
        inspect.getsourcelines(loss)[1],
    )
    with kernels.replaced_by_references() as shapes:
        jax.jit(jax.grad(loss)).lower(*args)  # What this leaves in the caches must hide nothing.
        choices = gpulosses.explain(jax.value_and_grad(loss), *args)
    assert len(shapes) == 4 and len(repr(choices).splitlines()) == len(expected)
    for i, (choice, (backend, reason)) in enumerate(zip(choices, expected, strict=True)):
        assert choice.backend == backend and reason in choice.reason
        assert choice.location == f"{__file__}:{first_line + 2 + i}"


@pytest.mark.across_versions
@pytest.mark.parametrize("axis_type", AXIS_TYPES, ids=lambda x: x.name)
def test_gives_the_shape_of_a_shard(axis_type, kernel_support):
    sharding = jax.NamedSharding(mesh_of(axis_type), jax.P("batch"))
    args = floats(8, 4096, sharding=sharding), floats(8, sharding=sharding)
    with kernels.replaced_by_references():
        [choice] = gpulosses.explain(jax.grad(lambda *x: cross_entropy(*x).mean()), *args)
    assert choice.backend == "mosaic" and "float32[2, 4096]" in choice.reason


@pytest.mark.across_versions
def test_blames_an_old_jax_only_where_a_kernel_would_run(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 0))
    step = jax.value_and_grad(lambda *x: cross_entropy(*x).mean())
    for rows, classes, reason in [
        (16, 1001, "below 32,768 entries"),
        (8192, 1001, "the kernels need jax"),
        (4, 2048, "the kernels need jax"),  # The first kernel would lose, but the second would win.
    ]:
        [choice] = gpulosses.explain(step, floats(rows, classes), np.zeros(rows, np.int32))
        assert reason in choice.reason


@pytest.mark.across_versions
def test_takes_models_and_static_arguments():
    def step(model, x, *, reduction):
        return model, gpulosses.l2_loss(model(x), reduction=reduction)

    layer = gpulosses.nn.SpectralNorm(eqx.nn.Linear(3, 2, key=jax.random.key(0)))
    model = eqx.nn.Sequential([layer, eqx.nn.Lambda(jnp.tanh)])
    choices = gpulosses.explain(step, model, floats(3), reduction="sum")
    assert [x.loss for x in choices] == ["SpectralNorm.normalized", "l2_loss"]
    assert "no loss" in repr(gpulosses.explain(jnp.sin, 1.0))


def test_a_step_that_returns_nothing(kernel_support):
    def step(state, labels):
        state["gradient"] = jax.grad(lambda x: cross_entropy(x, labels).mean())(state["logits"])
        cross_entropy(state["logits"], labels)

    with kernels.replaced_by_references():
        used, unused = gpulosses.explain(step, {"logits": floats(8, 4096)}, np.arange(8))
    assert used.backend == "mosaic" and "nothing uses" in unused.reason


@pytest.mark.parametrize("card", [kernels.B200, kernels.RTX_5090], ids=lambda x: x.device_kind)
def test_another_card_is_told_of_the_kernel_that_it_can_run(card, kernel_support, monkeypatch):
    def step(logits, fake, key):
        total = cross_entropy(logits, np.arange(8)).sum()
        return total + gpulosses.sliced_invariant_statistical_loss(fake, fake[:, 0], key=key)

    monkeypatch.setattr(compat, "_target", lambda *_: compat.Target(["cuda"], True, [card]))
    choices = gpulosses.explain(step, floats(8, 128256), floats(64, 4, 2), jax.random.key(0))
    assert len(choices) == 2 and all("opt in" in x.reason for x in choices)
