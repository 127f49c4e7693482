"""One test for each use of JAX's internals and each workaround, named after it.

Where a CPU can show the fault, the test shows it too, and so says when the workaround can go.
"""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from gpulosses._core import compat, jaxprs
from gpulosses._core.autodiff import with_derivatives
from tests import kernels
from tests.compare import in_a_scan
from tests.meshes import AXIS_TYPES, mesh_of, put

pytestmark = pytest.mark.across_versions


def run_with_default_compiler(program):
    environment = os.environ | {"XLA_FLAGS": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    options = {"text": True, "env": environment, "cwd": Path(__file__).parents[2]}
    return subprocess.check_output([sys.executable, "-c", program], **options)


def compiled_text(function, *args):
    return jax.jit(function).lower(*args).compile().as_text()


def test_each_has_a_test():
    names = {
        name
        for module in (compat, jaxprs)
        for name, x in vars(module).items()
        if getattr(x, "__module__", "") == module.__name__
    }
    untested = {name for name in names if name[0].islower() and f"test_{name}" not in globals()}
    assert "block_cse" in names and not untested


def test_import_touches_no_internal():
    """With those modules gone, the package imports, and a loss with no kernel still runs."""
    program = """
import sys, jax
for name in "core", "extend", "interpreters", "custom_derivatives":
    vars(jax).pop(name, None)
for name in "core", "extend", "extend.core", "interpreters", "custom_derivatives":
    sys.modules[f"jax.{name}"] = None
sys.modules["equinox"] = sys.modules["jax.experimental.pallas"] = None
import gpulosses
print(gpulosses.huber_loss(3.0))
"""
    assert run_with_default_compiler(program) == "2.5\n"


def test_custom_jvp():
    def second_derivative(custom_jvp):
        def inner(x):
            return x

        inner = custom_jvp(inner)
        inner.defjvp(lambda primals, tangents: (inner(*primals), 3 * tangents[0]))
        return jax.grad(jax.grad(in_a_scan(lambda x: inner(x) ** 2)))(1.0)

    assert second_derivative(compat.custom_jvp) == 18
    if jax.__version_info__ < (0, 12):  # JAX's own is right in 0.12.2.
        assert second_derivative(jax.custom_jvp) != 18


def test_is_perturbed():
    function = compat.custom_jvp(lambda x, y, count: x)
    seen = []

    def jvp(primals, tangents):
        seen.append(list(map(compat.is_perturbed, tangents)))
        return primals[0], tangents[0]

    function.defjvp(jvp, symbolic_zeros=True)
    jax.grad(function)(1.0, 2.0, 3)
    assert seen == [[True, False, False]]
    assert not compat.is_perturbed(np.zeros(2, jax.dtypes.float0))


def test_as_array():
    function = jax.custom_vjp(lambda x: (x, x))
    function.defvjp(
        lambda x: ((x.value, x.value), None),
        lambda _, both: (compat.as_array(both[0]) + 2 * compat.as_array(both[1]),),
        symbolic_zeros=True,
    )
    assert jax.grad(lambda x: function(x)[1])(1.0) == 2


def test_is_traced():
    assert jax.jit(compat.is_traced)(1.0) and not compat.is_traced(jnp.ones(2))


@pytest.mark.parametrize(("setting", "expected"), [(None, "default"), ("highest", "highest")])
def test_matmul_precision(setting, expected):
    with jax.default_matmul_precision(setting):
        assert compat.matmul_precision() == expected


def test_vary_with():
    """Without it, JAX refuses a rule that gives a replicated argument a gradient that varies."""
    product = jax.custom_vjp(lambda x, y: x * y)
    product.defvjp(lambda x, y: (x * y, y), lambda y, cotangent: (cotangent * y, None))

    def each(x, y):
        return product(compat.vary_with(x, y), y)

    mapped = jax.shard_map(each, mesh=mesh_of(), in_specs=(P(), P("batch")), out_specs=P("batch"))
    assert jax.grad(lambda x: mapped(x, np.float32([1, 2, 3, 4])).sum())(np.ones(1, "f")) == 10


def test_with_transpose():
    def function(x):
        return compat.with_transpose(lambda x: 2 * x, lambda x: 5 * x, x)

    assert jax.jvp(function, (1.0,), (3.0,)) == (2, 6)
    np.testing.assert_array_equal(jax.vmap(jax.grad(function))(jnp.ones(2)), [5, 5])


def test_linear_call():
    def times(x, matrix):
        return jax.lax.while_loop(lambda y: y[0] < 1, lambda y: (1, matrix @ x), (0, matrix[:, 0]))[
            1
        ]

    def ours(x, matrix):
        return compat.linear_call(times, lambda y, matrix: matrix.T @ y, x, matrix)

    x, matrix = jnp.array([1.0, 2.0]), jnp.arange(6.0).reshape(3, 2)
    with pytest.raises(ValueError, match="while_loop"):
        jax.jacrev(times)(x, matrix)
    np.testing.assert_array_equal(jax.jacrev(ours)(x, matrix), matrix)
    np.testing.assert_array_equal(jax.jacfwd(ours)(x, matrix), matrix)
    in_both = jax.jacfwd(jax.jacrev(ours), 1)(x, matrix)
    np.testing.assert_array_equal(in_both.reshape(6, 6), np.eye(6))
    shared = jax.grad(lambda x: jax.vmap(ours, (None, 2))(x, jnp.dstack([matrix] * 4)).sum())(x)
    np.testing.assert_array_equal(shared, 4 * matrix.sum(0))


def test_hoist_constants():
    weights = jnp.array([1.0, 2.0])
    function, [constant] = compat.hoist_constants(lambda x: weights @ x, weights)
    assert function(constant, weights) == 5 and function(-2 * constant, weights) == -10


def test_interpret():
    def apply(primitive, params, inputs):
        return (jax.lax.cos_p if primitive is jax.lax.sin_p else primitive).bind(*inputs, **params)

    nested = jax.jit(lambda x: 2 * with_derivatives(jnp.cos)(jnp.sin)(x))
    results = jaxprs.interpret(nested, [jax.ShapeDtypeStruct((), "float32")], [jnp.zeros(3)], apply)
    np.testing.assert_array_equal(results, [[2, 2, 2]])


def test_follow():
    """Each stand-in is the name of the step that made it."""

    class Named(str):
        shape, dtype = (), np.dtype("float32")

    def apply(step, inputs):
        described = (x if isinstance(x, Named) else f"{float(x):g}" for x in inputs)
        return [Named(f"{step.name}({', '.join(described)})")]

    def function(x):
        factors = jax.jit(jnp.square)(jnp.float32([2, 3]))
        return jax.lax.scan(
            lambda x, w: (jax.checkpoint(jnp.sin)(x) * w, None), x, factors, reverse=True
        )

    assert jaxprs.follow(function, [Named("x")], Named, apply) == ["mul(sin(mul(sin(x), 9)), 4)"]


def test_collective_axes():
    def ring(x):
        def step(total, _):
            return jax.lax.ppermute(total, "rows", [(0, 1), (1, 0)]) + x, None

        return jax.lax.scan(step, jnp.zeros(3), length=2)[0]

    def check(weight):
        def axes(function):
            return jaxprs.collective_axes(function, jnp.ones(3))

        assert axes(ring) == axes(jax.jit(lambda x: jax.lax.psum(x, "rows"))) == {"rows"}
        assert not axes(jax.jit(lambda x: x.sum() * jax.lax.psum(weight, "rows")))
        assert not axes(lambda x: x * jax.lax.axis_index("rows").astype(x.dtype))
        assert not axes(lambda x: jax.lax.psum(x, "single"))

        def layer(x, row):
            x, row = jax.jit(lambda x, row: (2 * x, 2 * row))(x, row)
            return x * jax.lax.psum(row, "rows"), None

        def branch(function):
            return lambda x: jax.lax.cond(weight > 0, function, lambda x: x, x)

        assert not axes(branch(lambda x: jax.lax.scan(layer, x, weight * jnp.ones(2))[0]))
        assert axes(branch(ring)) == {"rows"}

    jax.vmap(jax.vmap(check, axis_name="single"), axis_name="rows")(jnp.ones((2, 1)))

    @jax.shard_map(mesh=mesh_of(), in_specs=P("batch"), out_specs=None)
    def check_cast_to_varying(shard):
        assert not jaxprs.collective_axes(lambda x: x * shard, jnp.ones(1))

    jax.eval_shape(check_cast_to_varying, np.ones(4, "float32"))


def test_is_number():
    assert jaxprs.is_number(np.broadcast_to(2.0, (3, 4))) and jaxprs.is_number(np.ones(()))
    assert not any(map(jaxprs.is_number, [np.ones(2), np.ones(0), jnp.ones(())]))


def test_in_mesh():
    mesh, other = mesh_of(AXIS_TYPES[1]).abstract_mesh, mesh_of(cards=2).abstract_mesh
    with compat.in_mesh(None):
        assert jax.sharding.get_abstract_mesh().empty
    with compat.in_mesh(mesh), compat.in_mesh(other):
        assert jax.sharding.get_abstract_mesh() == mesh


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="its CPU compiler fuses regardless")
def test_materialize():
    def count_fusions(between):
        text = compiled_text(
            lambda x: jnp.cos(between(jnp.sin(x) + 1)) + 1, np.ones(99, np.float32)
        )
        return len(re.findall(r" fusion\(", text))

    assert count_fusions(compat.materialize) > count_fusions(lambda x: x)


def test_float_arange():
    """The fault shows only in a process that starts this way."""
    program = """
import numpy as np, gpulosses
x = np.linspace(0, 1, 20_000)
gpulosses.pooled_invariant_statistical_loss(x, x, num_fakes=3, temperature=1.0)
print(np.abs(gpulosses.rank_density(np.ones(11), x[::20], 1.0) - 1).max())
"""
    assert float(run_with_default_compiler(program)) < 1e-5


def test_round_to_float16():
    x = np.float32([1 / 3, 1000.3, -7.001])
    np.testing.assert_array_equal(jax.jit(compat.round_to_float16)(x), np.float16(x))


def test_pads_sum():
    """`tests.assemble` checks the rule against the compiler."""
    assert compat.pads_sum(3 * 1000003) and not compat.pads_sum(1399 * 1001)


def test_block_cse():
    def count_exponentials(copy):
        text = compiled_text(
            lambda x: (jnp.exp(x) + 1, jnp.exp(copy(x)) + 2), np.ones(99, np.float32)
        )
        return text.count(" exponential(")

    assert (count_exponentials(lambda x: x), count_exponentials(compat.block_cse)) == (1, 2)
    assert jax.value_and_grad(compat.block_cse)(-1.5) == (-1.5, 1)


def test_tagged():
    """The tag comes back while a rule is traced, after the block has ended."""
    seen = []

    @jax.custom_vjp
    def function(x):
        return x

    function.defvjp(lambda x: (x, ()), lambda _, d: (seen.append(compat.current_tag()) or d,))

    def loss(x):
        with compat.tagged("first"):
            return jax.jit(function)(x)

    jax.grad(loss)(1.0)
    assert seen == ["first"]


def test_current_tag():
    with compat.tagged("outer"), compat.tagged("inner"):
        assert compat.current_tag() == "inner"
    assert compat.current_tag() == ""


def test_choose_while_lowering():
    class Choice:
        def __init__(self):
            self.targets = []

        def reference(self, x):
            return [jnp.sin(x)]

        def kernel_for(self, target, x):
            self.targets.append((target.is_cuda, target.is_partitioned))
            return (lambda x: [jnp.tanh(x)]) if target.is_cuda else None

        def vmapped(self, axes, x):
            return [jnp.moveaxis(-x, *axes, 0)]

    choice, x = Choice(), jax.device_put(np.zeros((4, 1), np.float32), jax.devices("cpu")[0])
    function = functools.partial(compat.choose_while_lowering, choice)
    np.testing.assert_allclose(function(x + 1), [np.sin(x + 1)], rtol=1e-6)
    np.testing.assert_array_equal(jax.vmap(function, 1)(x + 1), [-1 - x.T])
    assert "tanh" in kernels.lower_for_cuda(function, x)
    kernels.lower_for_cuda(function, *put(mesh_of(), [P("batch")], [x]))
    assert choice.targets == [(False, False), (True, False), (True, True)]
