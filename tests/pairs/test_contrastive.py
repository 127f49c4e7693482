"""The contrastive losses in blocks and in their kernel, with masks, extremes and large batches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from scipy import special

import gpulosses as g
from tests import kernels
from tests.catalogue import CONTRASTIVE
from tests.compare import assert_close, in_float64, slow_except
from tests.meshes import AXIS_TYPES, mesh_of, put
from tests.pairs import reference

every_loss = pytest.mark.parametrize("name", CONTRASTIVE)
REFERENCES = reference.clip, reference.siglip, reference.supervised, reference.ntxent
TRUTHS = dict(zip(CONTRASTIVE, REFERENCES, strict=True))


def problem(name, count, width=20, dtype="float32"):
    """The loss with its options as arguments, their values, and which have gradients."""
    rng = np.random.default_rng(count)
    x, noise = rng.normal(size=(2, count, width)) / width**0.5
    if name in ("clip_loss", "siglip_loss"):
        second, options = (x + noise).astype(dtype), {"scale": 4, "bias": -3}
        options = options if name == "siglip_loss" else {"scale": 4}
    else:
        second, options = rng.integers(count // 4, size=count, dtype=np.int32), {"temperature": 0.2}

    def loss(x, second, *values, **others):
        return getattr(g, name)(x, second, **dict(zip(options, values, strict=True)), **others)

    args = [x.astype(dtype), second, *map(np.float32, options.values())]
    return loss, args, tuple(i for i, x in enumerate(args) if x.dtype.kind != "i")


def truth(name, args, floats):
    return in_float64(jax.value_and_grad(TRUTHS[name], floats), *args)


@pytest.fixture
def small_blocks(monkeypatch):
    """Only for sizes that no other test uses, as a loss is traced once for each."""
    sizes = {"pairs._PAIRS_PER_BLOCK": 1, "pairs._MIN_BLOCK_SIZE": 136}
    if not kernels.OBSTACLE:
        sizes |= {"kernel._BYTES_PER_BLOCK": 1, "kernel._MIN_BLOCK_SIZE": 136}
    for name, size in sizes.items():
        monkeypatch.setattr(f"gpulosses._contrastive.{name}", size)


@pytest.mark.parametrize("name", slow_except(CONTRASTIVE, "clip_loss"))
@pytest.mark.across_versions
def test_a_padded_batch_in_blocks_is_the_batch_without_its_padding(name, backend, small_blocks):
    """Only the first tiles have padding, so that the kernel has others with no pair to exclude."""
    loss, args, floats = problem(name, 261)
    kept = (np.arange(261) > 30) | (np.arange(261) % 3 == 0)
    value, gradients = truth(name, [x[kept] if x.ndim else x for x in args], floats)
    for x in args[: 2 if 1 in floats else 1]:
        x[~kept] = np.nan
    step = jax.value_and_grad(functools.partial(loss, where=kept, implementation=backend), floats)
    with jax.default_matmul_precision("default" if backend == "mosaic" else "highest"):
        ours = jax.device_get(jax.jit(step)(*args))
    assert not any(x[~kept].any() for x in ours[1] if x.ndim)
    unpadded = ours[0], [x[kept] if x.ndim else x for x in ours[1]]
    assert_close(unpadded, (value, gradients), 1e-3 if backend == "mosaic" else 1e-5)


@pytest.mark.parametrize("name", ["clip_loss", "ntxent"])
def test_second_derivatives_in_blocks(name, small_blocks):
    loss, [x, *rest], _ = problem(name, 140, 3)

    def curvature(loss, x, *rest):
        return jax.grad(lambda x: jnp.sum(jax.grad(loss)(x, *rest) ** 2))(x)

    expected = in_float64(functools.partial(curvature, TRUTHS[name]), x, *rest)
    assert_close(jax.jit(functools.partial(curvature, loss))(x, *rest), expected, 1e-5)


@every_loss
def test_nothing_unmasked_gives_zeros_and_a_bad_mask_gives_nan(name):
    loss, args, floats = problem(name, 8)
    step = jax.jit(jax.value_and_grad(lambda *x: loss(*x[:-1], where=x[-1]), floats))
    for count in 0, 1:
        results = step(*args, np.float32(np.arange(8) < count))
        assert any(map(np.any, jax.tree.leaves(results))) == (name == "siglip_loss" and count == 1)
    value, [gradient, *_] = step(*args, np.float32([1, 1, 1, -1e9, 1, 1, 1, 1]))
    assert np.isnan(value) and np.isnan(gradient[3]).all()


@pytest.mark.parametrize("name", ["clip_loss", "supervised_contrastive_loss"])
def test_a_tiny_loss_keeps_its_precision(name, backend):
    """With one positive at cosine 1 and n negatives at 0, the loss is log1p(n exp(-scale))."""
    is_clip, scale = name == "clip_loss", 50.0
    x = np.eye(4, dtype=np.float32).repeat(1 if is_clip else 2, axis=0)

    def loss(x, scale):
        if is_clip:
            return g.clip_loss(x, x, scale=scale, implementation=backend)
        options = {"temperature": 1 / scale, "implementation": backend}
        return g.supervised_contrastive_loss(x, x.argmax(1), **options)

    with jax.default_matmul_precision("default"):
        value, (d_x, d_scale) = jax.jit(jax.value_and_grad(loss, (0, 1)))(x, scale)
    expected = (3 if is_clip else 6) * np.exp(-scale)
    assert_close(value, expected, 1e-5)
    # The first row's second entry raises its similarity to one class, as anchor and as negative.
    assert_close((d_x[0, 1], d_scale), (2 * scale * expected / 3 / len(x), -expected), 1e-3)


@pytest.mark.parametrize("name", ["clip_loss", "siglip_loss"])
def test_any_scale(name):
    """The last is so large that a softmax picks one entry."""
    loss, args, floats = problem(name, 8)
    step = jax.jit(jax.value_and_grad(loss, floats))
    for scale in 0, -3, 1e30:
        args[2] = np.float32(scale)
        assert_close(step(*args), truth(name, args, floats), 1e-5, f"scale {scale}")


def test_limits_of_a_huge_scale():
    step, x = jax.jit(jax.value_and_grad(g.clip_loss)), np.eye(4, dtype=np.float32)
    for scale in 1e30, 3e38, np.inf:
        assert not any(map(np.any, step(x, x, scale=scale)))
        assert_close(step(x * 0 + 1, x * 0 + 1, scale=scale)[0], np.log(4), 1e-6)


def test_one_huge_entry_spoils_no_other(backend):
    loss, args, _ = problem("siglip_loss", 8)
    args[0][0, 0], args[1][:, 0] = 1e20, 0
    step = jax.value_and_grad(functools.partial(loss, implementation=backend))
    with jax.default_matmul_precision("default"):
        assert_close(jax.jit(step)(*args), truth("siglip_loss", args, 0), 2e-3)


def test_float16_gradients_wait_for_their_loss_scale():
    loss, args, _ = problem("clip_loss", 8, dtype="float16")
    args[2] = np.float32(1e-6)
    ours = jax.jit(jax.grad(lambda x: 2**15 * loss(x, *args[1:])))(args[0])
    assert_close(ours, 2**15 * truth("clip_loss", args, 0)[1], 2e-3)


@pytest.mark.parametrize("labels", [[0.5, 1.5, 0.5, 2], [True, False, True, True], [7, -9, 7, 300]])
def test_labels_need_only_be_equal(labels):
    x, labels = problem("ntxent", 4)[1][0], np.array(labels)
    assert_close(g.ntxent(x, labels), in_float64(reference.ntxent, x, labels, 0.07), 1e-5)


def test_nan_counts_even_in_no_pair():
    x, labels = np.eye(3, dtype=np.float32), np.float32([0, 1, 2])
    for loss in g.ntxent, g.supervised_contrastive_loss:
        assert loss(x, labels) == 0
        assert not jax.vjp(functools.partial(loss, labels=labels), x)[1](np.float32(np.inf))[
            0
        ].any()
        assert np.isnan([loss(x * [1, 1, np.nan], labels), loss(x, labels * [1, 1, np.nan])]).all()


def test_errors_name_the_cause():
    x = np.ones((4, 3), np.float32)
    assert g.siglip_loss(x, x, scale=np.ones(1), bias=np.zeros(1)).shape == ()
    for call, message in [
        (lambda: g.clip_loss(x, x[:1], scale=1), r"\(1, 3\).*matching rows"),
        (lambda: g.clip_loss(x[None], x[None], scale=1), "jax.vmap"),
        (lambda: g.clip_loss(x, x, scale=x[:, 0]), "`scale` must be one number"),
        (lambda: g.clip_loss(x, x, scale=1, where=x[:, :1]), r"`where` has shape \(4, 1\)"),
        (lambda: g.clip_loss(x[:0], x[:0], scale=1), "empty"),
        (lambda: g.supervised_contrastive_loss(x, x), r"`labels` has shape \(4, 3\)"),
        (lambda: g.ntxent(x, x[:, 0], implementation="mosaic"), "the precision is 'highest'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("name", ["clip_loss", "ntxent"])
def test_no_device_holds_the_matrix(name):
    count, (loss, args, floats) = 2**16, problem(name, 8)
    specs = [P("batch") if x.ndim else P() for x in args]
    mapped = functools.partial(loss, axis_name="batch")
    mapped = jax.shard_map(mapped, mesh=mesh_of(), in_specs=tuple(specs), out_specs=P())
    args = [np.resize(x, (count, *x.shape[1:])) if x.ndim else x for x in args]
    for function, axis_type in *((loss, x) for x in AXIS_TYPES), (mapped, AXIS_TYPES[0]):
        sharded = put(mesh_of(axis_type), specs, args)
        compiled = jax.jit(jax.value_and_grad(function, floats)).lower(*sharded).compile()
        assert (
            compiled.memory_analysis().temp_size_in_bytes < count**2 / 2
        )  # Of its count**2 bytes.


@pytest.mark.across_versions
def test_inputs_that_are_sharded_unusually():
    """First every device has the whole batch. Then features and labels share an axis."""
    loss, (x, labels, temperature), _ = problem("ntxent", 8)
    mapped = functools.partial(loss, axis_name="batch")
    mapped = jax.shard_map(mapped, mesh=mesh_of(), in_specs=P(), out_specs=P())
    ours = jax.jit(jax.grad(mapped))(x, labels, temperature)
    tiled = truth("ntxent", [np.tile(x, (4, 1)), np.tile(labels, 4), temperature], 0)[1]
    assert_close(ours, 4 * tiled[:8])
    specs = P(None, "batch"), P("batch"), P("batch")
    *sharded, where = put(mesh_of(AXIS_TYPES[1]), specs, (x, np.float32(labels), labels >= 0))
    assert_close(loss(*sharded, temperature, where=where), loss(x, labels, temperature))


@kernels.on_gpu
@every_loss
@pytest.mark.parametrize(("count", "width"), [(2500, 64), (4353, 700)])
def test_the_default_on_a_gpu(name, count, width):
    loss, args, floats = problem(name, count, width)
    step = jax.value_and_grad(loss, floats)
    with jax.default_matmul_precision("default"):
        assert {choice.backend for choice in g.explain(step, *args)} == {"mosaic"}
        ours = jax.jit(step)(*args)
    assert_close(ours, truth(name, args, floats), 1e-3)


@kernels.on_gpu
def test_clip_of_327680_rows_against_float64_on_some():
    """A row's gradient needs every column's normaliser, so float64 passes over all the blocks."""
    count, scale, some = 327680, 14.3, np.random.default_rng(0).choice(327680, 64, replace=False)
    x, noise = jax.random.normal(jax.random.key(0), (2, count, 768)) / 768**0.5
    x, y = x.astype("bfloat16"), ((x + 3 * noise) / 10**0.5).astype("bfloat16")
    value, gradients = jax.jit(jax.value_and_grad(g.clip_loss, (0, 1)))(x, y, scale=scale)

    @jax.jit
    def normalisers(a, b):
        blocks = a.reshape(-1, 2048, a.shape[1])
        return jax.lax.map(lambda a: jax.nn.logsumexp(scale * a @ b.T, axis=1), blocks).ravel()

    with jax.enable_x64():
        x, y = x.astype("float64"), y.astype("float64")
        x, y, rows, columns = jax.device_get((x, y, normalisers(x, y), normalisers(y, x)))
    assert_close(value, np.mean((rows + columns) / 2 - scale * np.sum(x * y, axis=1)), 1e-5)
    for ours, a, b, others in zip(gradients, (x, y), (y, x), (columns, rows), strict=True):
        logits = scale * a[some] @ b.T
        both = special.softmax(logits, axis=1) + np.exp(logits - others)
        assert_close(ours[some], scale * (both @ b / 2 - b[some]) / count, 3e-3)
