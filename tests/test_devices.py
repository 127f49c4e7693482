"""Every loss on four devices gives what it gives on one, and exchanges little."""

import functools
import socket
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import gpulosses
from tests import catalogue, kernels
from tests.catalogue import CONTRASTIVE, LOSSES, PER_EXAMPLE
from tests.compare import assert_close, repeats_one_label
from tests.isl.reference import samples
from tests.meshes import AXIS_TYPES, exchanged, mesh_of, put
from tests.platforms import as_on_a_gpu
from tests.test_contract import MASKED_BY_ENTRY

# These compare or sort all the samples, or their first axis is not a batch.
GATHERS = "pooled", "rank_div", "sliced_w", "energy", "hill", "operator", "convol", "lipschitz"
GATHERS += CONTRASTIVE
BATCH = 64
sliced = gpulosses.sliced_invariant_statistical_loss
pooled = gpulosses.pooled_invariant_statistical_loss


def problem(name):
    """A reduced loss, its arguments and their specs. The first device has only masked examples."""
    entry, rng = LOSSES[name], np.random.default_rng(0)
    order = rng.integers(8, size=BATCH)
    args = [x if i in entry.shared else x[order] for i, x in enumerate(entry.args)]
    args[0] = args[0] * rng.uniform(0.9, 1, args[0].shape).astype(np.float32)
    specs = [P() if i in entry.shared else P("batch") for i in range(len(args))]

    def masked(*args, **options):
        return entry.loss(*args[:-1], where=args[-1], **options)

    if name in CONTRASTIVE:
        return masked, [*args, np.arange(BATCH) >= 20], [*specs, P("batch")]
    if name not in PER_EXAMPLE and "mean" not in name:
        return entry.loss, args, specs

    def loss(*args, **options):
        *args, where, weights = args
        if name in PER_EXAMPLE:
            options["reduction"] = "mean"
        return entry.loss(*args, where=where, weights=weights, **options)

    where, weights = np.arange(BATCH) >= 20, rng.uniform(0.5, 2, BATCH).astype(np.float32)
    if name.startswith(MASKED_BY_ENTRY) or (name not in PER_EXAMPLE and args[0].ndim == 2):
        where = where[:, None]
        weights = weights if name in PER_EXAMPLE else weights[:, None]
    return loss, [*args, where, weights], [*specs, P("batch"), P("batch")]


def with_gradients(loss, args):
    floats = tuple(i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating))
    return jax.value_and_grad(lambda *args: jnp.sum(jnp.square(1 + loss(*args))), floats)


def on_each_device(loss, specs, mesh=None, axis_name="batch", **options):
    loss = functools.partial(loss, axis_name=axis_name)
    mesh = mesh or mesh_of()
    return jax.shard_map(loss, mesh=mesh, in_specs=tuple(specs), out_specs=P(), **options)


@catalogue.every_loss_marked(others=pytest.mark.slow)
def test_sharded_batch_gives_the_loss_of_one_device(name):
    loss, args, specs = problem(name)
    expected = jax.jit(with_gradients(loss, args))(*args)
    cases = {axis_type.name: (loss, mesh_of(axis_type)) for axis_type in AXIS_TYPES}
    if LOSSES[name].takes("axis_name"):
        cases["shard_map"] = on_each_device(loss, specs), mesh_of()
    for label, (function, mesh) in cases.items():
        sharded, step = put(mesh, specs, args), jax.jit(with_gradients(function, args))
        compiled = step.lower(*sharded).compile()
        assert_close(compiled(*sharded), expected, 3e-5, label)
        if label == "Explicit":
            with jax.set_mesh(mesh):  # It changes the types of arrays that are made inside.
                assert step.eval_shape(*sharded)[0].shape == ()
            assert step.eval_shape(sharded[0], *args[1:])[0].shape == ()
        # One number for each of a device's examples would be more than this.
        large = [message for message in exchanged(compiled) if message[1] >= BATCH // 4]
        assert name.startswith(GATHERS) or not large, label


@pytest.mark.across_versions
def test_the_joint_sums_of_a_gpu_are_taken_on_each_shard():
    x = np.random.default_rng(0).normal(size=(BATCH, 41)).astype(np.float32)
    loss = functools.partial(gpulosses.mean_squared_error, targets=0.0)
    cases = [(loss, mesh_of(axis_type)) for axis_type in AXIS_TYPES]
    for function, mesh in *cases, (on_each_device(loss, [P("batch")]), mesh_of()):
        [sharded] = put(mesh, [P("batch")], [x])
        with as_on_a_gpu():
            compiled = jax.jit(jax.value_and_grad(function)).lower(sharded).compile()
        assert_close(compiled(sharded), (np.mean(x**2), 2 * x / x.size), 1e-5)
        assert all(size <= mesh.size for _, size in exchanged(compiled))


def test_every_reduced_loss_takes_axis_name():
    def is_reduced(entry):
        shape = jax.eval_shape(entry.loss, *entry.args).shape
        return entry.name in PER_EXAMPLE or shape == ()

    without = catalogue.where(lambda entry: is_reduced(entry) and not entry.takes("axis_name"))
    assert without == ["operator_norm", "convolution_norm_bound", "lipschitz_bound"]


@pytest.mark.parametrize("name", catalogue.where(lambda entry: entry.takes("implementation")))
@pytest.mark.across_versions
def test_each_device_runs_the_kernel(name, kernel_support):
    loss, args, specs = problem(name)
    options = {"dtype": jnp.bfloat16} if name.startswith(("linear_token", "linear_dist")) else {}
    loss = functools.partial(loss, implementation="mosaic", **options)
    if LOSSES[name].takes("axis_name"):
        mapped = on_each_device(loss, specs)
    else:
        mapped = jax.shard_map(loss, mesh=mesh_of(), in_specs=tuple(specs), out_specs=P("batch"))
    with jax.default_matmul_precision("default" if name in CONTRASTIVE else "highest"):
        text = kernels.lower_for_cuda(with_gradients(mapped, args), *args)
    assert "mosaic_gpu" in text and (name.startswith(GATHERS) or "all_gather" not in text)


@pytest.mark.parametrize(
    "name", ["sigmoid_focal_loss", "softmax_cross_entropy_with_integer_labels"]
)
@pytest.mark.across_versions
def test_rules_around_the_kernels_sum_over_devices(name, kernel_support):
    loss, args, specs = problem(name)
    mapped = on_each_device(functools.partial(loss, implementation="mosaic"), specs)
    with kernels.replaced_by_references():
        ours = jax.jit(with_gradients(mapped, args))(*args)
    assert_close(ours, jax.jit(with_gradients(loss, args))(*args), 1e-5)


def isl_with_everything(function, fake, real, key=jax.random.key(0), **options):  # noqa: B008
    options |= {"num_directions": 5, "num_worst": 3, "dither_key": jax.random.key(1)}
    return function(fake if function is sliced else fake[:, 0], real, key=key, **options)


def shards_that_differ():
    """A mean of local losses, or a temperature for each device, would be far off."""
    fake, real, _ = samples(BATCH, 3, 1, 5)
    scales = np.repeat(np.float32([0.1, 1, 5, 20]), BATCH // 4)[:, None]
    return fake * scales[..., None], real * scales


@pytest.mark.parametrize("function", [sliced, pooled])
@pytest.mark.slow
def test_isl_has_one_temperature_one_histogram_and_one_dither(function):
    loss, args = functools.partial(isl_with_everything, function), shards_that_differ()
    expected = jax.jit(jax.value_and_grad(loss, (0, 1)))(*args)
    axes, mesh = ("hosts", "cards"), mesh_of(hosts=2, cards=2)
    mapped = on_each_device(loss, [P(axes)] * 2, mesh, axes)
    assert_close(jax.jit(jax.value_and_grad(mapped, (0, 1)))(*args), expected)
    sharded = put(mesh_of(AXIS_TYPES[1]), [P("batch")] * 2, args)
    assert_close(jax.jit(jax.value_and_grad(loss, (0, 1)))(*sharded), expected)


def test_a_key_for_each_device_gives_nan():
    def loss(fake, real, axis_name):
        key = jax.random.fold_in(jax.random.key(0), jax.lax.axis_index(axis_name))
        return sliced(fake, real, key=key, axis_name=axis_name)

    mapped = on_each_device(loss, [P("batch")] * 2)
    value, gradient = jax.jit(jax.value_and_grad(mapped))(*shards_that_differ())
    assert np.isnan(value) and np.isnan(gradient).all()


def test_isl_exchanges_what_the_manual_says():
    fake, real, directions = samples(BATCH, 3, 7, 5)
    mapped = on_each_device(functools.partial(sliced, directions=directions), [P("batch")] * 2)
    compiled = jax.jit(jax.value_and_grad(mapped)).lower(fake, real).compile()
    assert sum(size for _, size in exchanged(compiled)) == 7 * (4 + 4) + 5 + 3


@pytest.mark.parametrize(
    "name",
    ["huber_loss", "root_mean_squared_error", "invariant_statistical_loss", "ntxent", "clip_loss"],
)
def test_axes_without_types_follow_jax(name):
    """There each device's gradient is counted once for each device, so users take a `pmean`."""
    loss, args, specs = problem(name)
    expected = jax.jit(jax.value_and_grad(loss))(*args)
    unchecked = on_each_device(loss, specs, check_vma=False)
    assert_close(jax.jit(jax.value_and_grad(unchecked))(*args), expected)

    axes = [0 if spec else None for spec in specs]
    parts = [x.reshape(4, -1, *x.shape[1:]) if s else x for x, s in zip(args, specs, strict=True)]
    each = jax.value_and_grad(functools.partial(loss, axis_name="batch"))
    values, gradients = jax.jit(jax.vmap(each, axes, axis_name="batch"))(*parts)
    assert_close((values[3], gradients.reshape(args[0].shape) / 4), expected)


@pytest.mark.parametrize("bad", ["input", "option"])
def test_a_bad_value_on_one_device_reaches_all(bad):
    def loss(x, delta, axis_name):
        return gpulosses.huber_loss(x, delta=delta, reduction="sum", axis_name=axis_name)

    x, delta = np.ones((2, 8), np.float32)
    x[7], delta[7] = (np.nan, 1) if bad == "input" else (1, -1)
    value = on_each_device(loss, [P("batch")] * 2)(x, delta)
    assert all(np.isnan(shard.data) for shard in value.addressable_shards)


@pytest.mark.parametrize("name", ["huber_loss", "softmax_cross_entropy_with_integer_labels"])
@repeats_one_label
def test_gradients_of_shared_arguments_are_summed_before_they_are_sent(name):
    def loss(x, targets, option, weight):
        options = {"delta" if name == "huber_loss" else "z_loss": option}
        return LOSSES[name].loss(x, targets, **options, weights=weight, reduction="sum")

    mesh, half = mesh_of(AXIS_TYPES[1]), np.float32(0.5)
    targets = np.ones(3, np.float32) if name == "huber_loss" else np.int32(1)
    args = put(mesh, [P("batch"), P(), P(), P()], (samples(BATCH, 1, 1, 3)[1], targets, half, half))
    compiled = jax.jit(with_gradients(loss, args)).lower(*args).compile()
    assert max(size for _, size in exchanged(compiled)) <= 3


def test_rank_test_of_a_sharded_batch():
    fake, real, directions = samples(BATCH, 3, 2, 2)

    @jax.jit
    def tests(*samples):
        options = {"directions": directions}
        return gpulosses.rank_test(*samples, **options), gpulosses.adaptive_num_fakes(
            *samples, **options
        )

    for mesh in map(mesh_of, AXIS_TYPES):
        assert_close(tests(*put(mesh, [P("batch")] * 2, (fake, real))), tests(fake, real))


@pytest.mark.parametrize("spec", [P("batch"), P(None, "batch"), P()], ids=str)
@pytest.mark.across_versions
def test_layer_with_a_sharded_weight(spec):
    layer = gpulosses.nn.SpectralNorm(eqx.nn.Linear(8, 4, use_bias=False, key=jax.random.key(0)))

    @jax.jit
    @jax.value_and_grad
    def penalty(weight):
        normalized = eqx.tree_at(lambda layer: layer.layer.weight, layer, weight).normalized()
        return jnp.sum(normalized.weight**3) + gpulosses.lipschitz_bound([weight, jnp.ones((4, 8))])

    weight = np.asarray(layer.layer.weight)
    assert_close(penalty(*put(mesh_of(AXIS_TYPES[1]), [spec], [weight])), penalty(weight))


@pytest.mark.parametrize("axis_type", AXIS_TYPES, ids=str)
@pytest.mark.across_versions
def test_depthwise_convolution_on_a_mesh(axis_type):
    """`lipschitz_bound` maps its layers' weights, as an ensemble of normalised layers does."""

    def convolve(weight, x):
        return jax.lax.conv_general_dilated(x, weight, [1], "SAME", feature_group_count=2)

    def bound(weight):
        return gpulosses.lipschitz_bound(functools.partial(convolve, weight), like)

    def from_the_matrix(weight):
        return jnp.linalg.norm(jax.jacobian(convolve, 1)(weight, like).reshape(10, 10), 2)

    like = np.zeros((1, 2, 5), np.float32)
    weight = np.random.default_rng(0).standard_normal((2, 1, 3), np.float32)
    expected = jax.value_and_grad(from_the_matrix)(weight)
    with jax.set_mesh(mesh_of(axis_type)):
        assert_close(jax.jit(jax.value_and_grad(bound))(weight), expected)


needs_sharded_select = pytest.mark.skipif(
    jax.__version_info__ < (0, 10, 2),
    reason="Along an Explicit axis, this jax cannot `vmap` a `where` between two constants.",
)


@pytest.mark.parametrize(
    "name",
    [
        "spectral_norm",
        "ctc_loss",
        pytest.param("convolution_norm_bound", marks=needs_sharded_select),
    ],
)
@pytest.mark.across_versions
def test_loops_under_vmap_over_an_explicit_axis(name):
    entry, mesh = LOSSES[name], mesh_of(AXIS_TYPES[1])
    stacks = [np.stack([x[::step] for step in (1, -1, 1, -1)]) for x in entry.args]
    step = jax.jit(with_gradients(jax.vmap(entry.loss), stacks))
    expected = step(*stacks)
    with jax.set_mesh(mesh):
        assert_close(step(*put(mesh, [P("batch")] * len(stacks), stacks)), expected)


def bound_of_a_chain(first, second):
    return gpulosses.lipschitz_bound(lambda x: second @ jax.nn.relu(first @ x), first[0])


@pytest.mark.parametrize(
    ("loss", "shape"),
    [
        (gpulosses.sliced_wasserstein_distance, (9,)),
        pytest.param(pooled, (9,), marks=pytest.mark.slow),
        (lambda *weights: gpulosses.lipschitz_bound(weights), (3, 3)),
        pytest.param(bound_of_a_chain, (3, 3), marks=pytest.mark.slow),
    ],
    ids=["Wasserstein", "pooled", "product of norms", "traced model"],
)
@pytest.mark.across_versions
@needs_sharded_select
def test_one_input_shared_under_vmap_over_an_explicit_axis(loss, shape):
    mesh, rng = mesh_of(AXIS_TYPES[1]), np.random.default_rng(0)
    args = [rng.standard_normal(x, np.float32) for x in [(4, *shape), shape]]
    step = jax.jit(with_gradients(jax.vmap(loss, (0, None)), args))
    expected = step(*args)
    with jax.set_mesh(mesh):
        assert_close(step(*put(mesh, [P("batch"), P()], args)), expected)


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = [
        [sys.executable, "-m", "tests.one_of_two_processes", address, rank] for rank in "01"
    ]
    options = {"cwd": Path(__file__).parents[1], "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, **options) for command in commands]
    try:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert all(text.count("agrees") == 4 for text in printed)
