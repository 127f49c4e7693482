"""Under a sharded `jit`, each device takes the kernel's branch with its own shard."""

import contextlib
import functools
import itertools
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import AbstractMesh, AxisType

import gpulosses
from gpulosses._core import partitioning
from tests import kernels
from tests.compare import assert_close, slow_except
from tests.meshes import AXIS_TYPES, exchanged, mesh_of, put

pytestmark = [pytest.mark.across_versions, pytest.mark.usefixtures("kernel_support")]
every_axis_type = pytest.mark.parametrize("axis_type", AXIS_TYPES, ids=lambda x: x.name)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def focal(x, y, **options):
    return gpulosses.sigmoid_focal_loss(x, y > 0, weights=y * y, reduction="mean", **options)


def cross_entropy(x, y, class_weights, **options):
    options |= {"label_smoothing": 0.1, "ignore_index": 1, "reduction": "mean"}
    labels, class_weights = (5 * jnp.abs(y)).astype(int) % 12, class_weights**2
    return gpulosses.softmax_cross_entropy_with_integer_labels(
        x, labels, class_weights=class_weights, **options
    )


def unweighted(x, y, **options):
    labels = (5 * jnp.abs(y)).astype(int) % x.shape[-1]
    options |= {"label_smoothing": 0.1, "reduction": "mean"}
    return gpulosses.softmax_cross_entropy_with_integer_labels(x, labels, **options)


def cosine(x, y, **options):
    return gpulosses.cosine_distance(x, y, **options).mean()


def soft(x, y, **options):
    return gpulosses.softmax_cross_entropy(x, y * y, **options).mean()


def dice(x, y, **options):
    labels = (5 * jnp.abs(y)).astype(int) % x.shape[-1]
    return gpulosses.dice_loss(x, labels, where=y > 0, **options).mean()


def linear(features, y, kernel, **options):
    options |= {"block_size": 16, "reduction": "mean"}
    return gpulosses.linear_softmax_cross_entropy(features, kernel, (y > 0).astype(int), **options)


def clip(x, y, **options):
    with jax.default_matmul_precision("default"):
        return gpulosses.clip_loss(x, y, scale=0.5, where=y[:, 0] > 0, **options)


def energy(x, y, **options):
    return gpulosses.energy_distance(x, y, **options)


def isl(fake, real, directions, **options):
    return gpulosses.sliced_invariant_statistical_loss(fake, real, directions=directions, **options)


def power(matrix, vector, **options):
    return gpulosses.power_iteration(matrix + 1, vector, num_steps=2, **options)[0].sum()


def norm(matrices, **options):
    return gpulosses.spectral_norm(matrices, **options).sum()


def batched(loss):
    return lambda *x, **options: jax.vmap(functools.partial(loss, **options))(*x).sum()


BOTH, ROWS = P(("b", "a")), [(8, 6, 12), (8, 6), (12,)]
# The loss, its shapes, their specs on a 2 x 2 mesh, and the shape that the kernel gets.
CASES = {
    "entries": (focal, [(8, 6)] * 2, [P("b", "a")] * 2, (4, 3)),
    "only labels": (focal, [(8, 6)] * 2, [P(), P("a")], (4, 6)),
    "replicated": (focal, [(8, 6)] * 2, [P()] * 2, (8, 6)),
    "rows": (cross_entropy, ROWS, [BOTH, BOTH, P()], (2, 6, 12)),
    "classes": (cross_entropy, ROWS, [P("a", None, "b"), P("a"), P("b")], (4, 6, 6)),
    "vectors": (cosine, [(8, 6)] * 2, [BOTH] * 2, (2, 6)),
    "features": (cosine, [(8, 6)] * 2, [P("a", "b")] * 2, None),
    "pixels": (dice, [(4, 6, 3), (4, 6)], [P("a", "b")] * 2, (2, 3, 3)),
    "linear": (linear, [(32, 3), (32,), (3, 10)], [P("a"), P("a"), P(None, "b")], (8, 5)),
    "pairs": (clip, [(8, 6)] * 2, [BOTH] * 2, (2, 6)),
    "points": (energy, [(8, 6)] * 2, [P("a", "b")] * 2, (4, 6)),
    "samples": (isl, [(64, 2, 2), (64, 2), (5, 2)], [P("b"), P("b"), P()], (32, 2, 2)),
    "directions": (isl, [(64, 2, 2), (64, 2), (4, 2)], [P("b"), P("b"), BOTH], (32, 2, 2)),
    "vmap": (batched(isl), [(4, 6, 2, 1), (4, 6, 1), (4, 1, 1)], [BOTH] * 3, (1, 6, 2, 1)),
    "matrix rows": (power, [(8, 128), (128,)], [BOTH, P()], (2, 128)),
    "matrix columns": (power, [(8, 128), (128,)], [P("a", "b"), P("b")], None),
    "matrices": (norm, [(4, 5, 3)], [P("a")], (2, 3, 3)),
}
# Devices that share rows exchange up to five numbers for each. The others gather the directions,
# the gradient of a replicated argument, and the starting vector.
GATHERED = {"classes": 2 * 5 * 24, "linear": 2 * 4 * 8, "directions": 4 * 3, "only labels": 8 * 6}
GATHERED |= {"matrix columns": 128, "pairs": 8 * 6, "points": 16 * 6}


def step(loss, implementation):
    return jax.jit(jax.value_and_grad(functools.partial(loss, implementation=implementation)))


def gathers(compiled):
    return [size for kind, size in exchanged(compiled) if kind != "all-reduce"]


@pytest.mark.parametrize("name", slow_except(CASES, "entries", "classes", "vmap", "matrix rows"))
def test_each_device_runs_the_kernel_on_its_shard(name):
    loss, shapes, specs, local = CASES[name]
    args = [normal(*shape) + i for i, shape in enumerate(shapes)]
    with jax.default_device(jax.devices("cpu")[0]):  # A GPU would round CLIP's products to tf32.
        expected = step(loss, "xla")(*args)
    for axis_type in AXIS_TYPES:
        mesh = mesh_of(axis_type, a=2, b=2)
        sharded = put(mesh, specs, args)
        context = jax.set_mesh(mesh) if name != "samples" else contextlib.nullcontext()
        with kernels.replaced_by_references() as seen, context:
            compiled = step(loss, "mosaic").lower(*sharded).compile()
            assert_close(compiled(*sharded), expected, 3e-5, axis_type.name)
        assert set(seen) == ({local} if local else set()), axis_type
        assert max(gathers(compiled), default=0) <= GATHERED.get(name, 0), axis_type


@pytest.mark.parametrize(
    "loss, shapes, spec, local",
    [
        (focal, [(5, 2)] * 2, BOTH, {(2, 2), (1, 2)}),  # The last shard is empty.
        (cross_entropy, [(3, 12), (3,), (12,)], P("a", "b"), {(2, 6), (1, 6)}),
        (cross_entropy, [(4, 13), (4,), (13,)], P("a", "b"), {(2, 7), (2, 6)}),
        (cross_entropy, [(4, 14), (4,), (14,)], P(None, ("b", "a")), {(4, 4), (4, 2)}),
        (unweighted, [(3, 13), (3,)], P("a", "b"), {(2, 7), (2, 6), (1, 7), (1, 6)}),
        (unweighted, [(4, 5), (4,)], P(None, ("b", "a")), {(1, 5)}),  # One shard would be empty.
        (isl, [(8, 2, 2), (8, 2), (3, 2)], P("a", None, "b"), {(2, 2, 2)}),
        (clip, [(5, 3)] * 2, BOTH, {(2, 3)}),
        (soft, [(3, 13)] * 2, P("a", "b"), set()),
        (dice, [(3, 5, 3), (3, 5)], P("a", "b"), {(2, 3, 3), (2, 2, 3), (1, 3, 3), (1, 2, 3)}),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
@pytest.mark.slow
def test_axes_that_are_uneven_or_must_be_whole(loss, shapes, spec, local):
    mesh, args = mesh_of(a=2, b=2), [normal(*shape) + i for i, shape in enumerate(shapes)]

    def constrained(x, *rest, **options):
        return loss(
            jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec)), *rest, **options
        )

    with kernels.replaced_by_references() as seen:
        ours = step(constrained, "mosaic")(*args)
    assert set(seen) == local
    assert_close(ours, step(loss, "xla")(*args), 1e-5)


@pytest.mark.parametrize("spec", [P(None, BOTH[0]), P("a", "b"), BOTH], ids=str)
def test_uneven_sides_of_a_matrix(spec):
    mesh, args = mesh_of(a=2, b=2), [normal(7, 11), normal(11)]

    def constrained(matrix, vector, **options):
        # XLA fills the last shard up with zeros, which `power` then makes junk.
        matrix = jax.lax.with_sharding_constraint(matrix, jax.NamedSharding(mesh, spec))
        return power(matrix, vector, **options)

    with kernels.replaced_by_references():
        assert_close(step(constrained, "mosaic")(*args), step(power, "xla")(*args), 1e-5)


@every_axis_type
def test_the_size_of_a_shard_decides(axis_type):
    def backends(size):
        sharding = jax.NamedSharding(mesh_of(axis_type), P("batch"))
        x = jax.ShapeDtypeStruct((size,), np.float32, sharding=sharding)
        with kernels.replaced_by_references():
            return [x.backend for x in gpulosses.explain(step(focal, None), x, x)]

    assert backends(2**24) == ["mosaic"] and backends(2**23) == ["xla"]


@every_axis_type
def test_a_shard_map_over_some_axes(axis_type):
    mesh, args = mesh_of(axis_type, a=2, b=2), [normal(8, 6), normal(8, 6) + 1]
    loss = functools.partial(focal, axis_name="a")

    def mapped(*args, **options):
        placement = {"in_specs": P("a"), "out_specs": P(), "axis_names": {"a"}}
        return jax.shard_map(functools.partial(loss, **options), **placement)(*args)

    with kernels.replaced_by_references() as seen, jax.set_mesh(mesh):
        sharded = put(mesh, [P("a", "b")] * 2, args)
        if axis_type == AxisType.Auto:
            with pytest.raises(ValueError, match="must leave no `Auto` axis"):
                step(mapped, "mosaic")(*sharded)
            return
        ours = step(mapped, "mosaic")(*sharded)
    assert set(seen) == {(4, 3)}
    assert_close(ours, step(focal, "xla")(*args), 1e-5)


@every_axis_type
def test_lowering_and_export_need_no_devices(axis_type):
    sharding = jax.NamedSharding(AbstractMesh((64,), ("batch",), (axis_type,)), P("batch"))
    args = [jax.ShapeDtypeStruct((2**29,), np.float32, sharding=sharding)] * 2
    text = kernels.lower_for_cuda(step(focal, None), *args)
    assert ("CustomSPMDPartitioning" if axis_type == AxisType.Auto else "mosaic_gpu") in text
    exported = jax.export.export(step(focal, None), platforms=["cuda"])(*args).mlir_module()
    assert "CustomSPMDPartitioning" not in exported and "mosaic_gpu" not in exported
    if axis_type == AxisType.Auto:
        with pytest.raises(ValueError, match="an export cannot split a kernel"):
            jax.export.export(step(focal, "mosaic"), platforms=["cuda"])(*args)


def test_the_older_partitioner_gets_the_xla_path():
    args = put(mesh_of(), [P("batch")] * 2, [normal(8, 4096), normal(8)])
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        with kernels.replaced_by_references():
            [choice] = gpulosses.explain(step(unweighted, None), *args)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert choice.backend == "xla" and "Shardy" in choice.reason


def test_an_executable_can_be_serialised():
    args = put(mesh_of(), [P("batch")] * 2, [normal(8, 6), normal(8, 6) + 1])
    with kernels.replaced_by_references():
        compiled = step(focal, "mosaic").lower(*args).compile()
    loaded = deserialize_and_load(*serialize(compiled), "cpu", jax.devices("cpu"))
    assert_close(loaded(*args), step(focal, "xla")(*args), 1e-5)


def names_in_the_program(loss):
    args = put(mesh_of(), [P("batch")] * 2, [normal(8, 4096)] * 2)
    return re.findall(r'"([0-9a-f]{64})"', kernels.lower_for_cuda(step(loss, "mosaic"), *args))


def test_the_compilation_cache_can_tell_programs_apart_and_find_them_again():
    program = f"from {__name__} import *; print(*names_in_the_program(focal))"
    options = {"cwd": Path(__file__).parents[2], "text": True}
    in_another_process = subprocess.check_output([sys.executable, "-c", program], **options).split()
    assert len(in_another_process) == 2 and names_in_the_program(focal) == in_another_process
    assert names_in_the_program(functools.partial(focal, gamma=3))[0] not in in_another_process


def test_kernels_that_share_a_reference_have_names_of_their_own():
    def loss(x, _, **options):
        labels = jnp.zeros(len(x), int)
        return gpulosses.softmax_cross_entropy_with_integer_labels(x, labels, **options).sum()

    # On long rows, only for a sum does the kernel write the gradient.
    summed = functools.partial(loss, reduction="sum")
    assert not set(names_in_the_program(loss)) & set(names_in_the_program(summed))


def test_any_mesh_is_rebuilt_from_the_tiling():
    sizes = {"a": 2, "b": 3, "c": 4}
    places = dict(zip(sizes, np.indices(tuple(sizes.values())).reshape(3, -1), strict=True))

    def tiling_of(spec, sizes, places):
        columns = [0 * next(iter(places.values())) for _ in spec]
        for i, names in enumerate(spec):
            for name in jax.tree.leaves(names):
                columns[i] = columns[i] * sizes[name] + places[name]
        return np.transpose(columns)

    for order, cut, end in itertools.product(itertools.permutations(sizes), range(4), range(4)):
        tiling = tiling_of([order[:cut], order[cut:end]], sizes, places)
        [rebuilt] = partitioning._on_one_mesh([tiling])
        shape = rebuilt.mesh.shape
        indices = np.indices(tuple(shape.values())).reshape(len(shape), -1)
        again = tiling_of(rebuilt.spec, shape, dict(zip(shape, indices, strict=True)))
        np.testing.assert_array_equal(again, tiling)
