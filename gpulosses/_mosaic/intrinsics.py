"""Operations that Pallas lacks or lowers slowly, written with Mosaic's internals.

The interpreter cannot run these, so `tests/kernels.py` has a stand-in for each.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, memref, nvvm, vector
from jaxtyping import Array

from gpulosses._mosaic.registers import PER_THREAD, Fragment, PerThread, zeros

# jax 0.12 refuses a kernel that may write to its input. In 0.11, a reference has no such flag.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}


def has_tma() -> bool:
    """Whether the card that Mosaic is compiling for has TMA, and with it clusters."""
    return mgpu.utils._infer_arch() >= (9, 0)


def synchronize() -> None:
    """A barrier for the block's threads. Pallas' own includes a fence that needs TMA."""
    if has_tma():
        plgpu.commit_smem()
    else:
        ptx("bar.sync 1, 128;")


def synchronize_warpgroup() -> None:
    """Mosaic's barrier for this warpgroup, without the slow fence that only TMA and wgmma need."""
    ptx("{ .reg .u32 i; mov.u32 i, %tid.x; shr.u32 i, i, 7; add.u32 i, i, 1; bar.sync i, 128; }")


def _unary(instruction: Callable[[Any], Any], x: Array, layout: Any) -> Array:
    def emit(_: Any, registers: Any) -> Any:
        return registers.foreach(lambda value, _: instruction(value), create_array=True)

    return _inline(emit, (layout,), x.shape, layout)(x)


def _binary(instruction: Callable[..., Any], x: Array, y: Array, layout: Any) -> Array:
    def emit(_: Any, left: Any, right: Any) -> Any:
        return left._pointwise(instruction, right)

    return _inline(emit, (layout, layout), x.shape, layout)(x, y)


# These take float32.
# One instruction, right to 1 ulp. Pallas lowers `1 / x` to about ten.
reciprocal = functools.partial(_unary, nvvm.rcp_approx_ftz_f)
# Pallas would write these as inline assembly, whose repeats LLVM cannot merge.
exp2 = functools.partial(_unary, lambda x: nvvm.ex2(x, ftz=True))
# Pallas' own takes three more instructions, for subnormal numbers.
rsqrt = functools.partial(_unary, lambda x: nvvm.rsqrt(x, ftz=True))
absolute = functools.partial(_unary, math.absf)
floor = functools.partial(_unary, math.floor)
maximum = functools.partial(_binary, arith.maximumf)
minimum = functools.partial(_binary, arith.minimumf)


def load_repeated(ref: Any, repeats: int, rows: int) -> Array:
    """`jnp.repeat(ref[...], repeats, axis=0)[:rows]`, in the layout of a wgmma operand."""
    shape, layout = (rows, ref.shape[1]), plgpu.Layout.WGMMA

    def emit(_: Any, source: Any, template: Any) -> Any:
        def element(_: Any, index: Any) -> Any:
            row = arith.divui(index[0], mgpu.c(repeats, ir.IndexType.get()))
            return memref.load(source, [row, index[1]])

        return template.foreach(element, create_array=True)

    return _inline(emit, (plgpu.RefType(), layout), shape, layout)(ref, zeros(shape, layout))


def gather(ref: Any, starts: Array, fragment: Fragment) -> Array:
    """Each vector from its own place in a flat `ref`, which must be a multiple of its size."""
    alignment = fragment.vector_size * ref.dtype.itemsize

    def emit(_: Any, source: Any, starts: Any) -> Any:
        kind = ir.VectorType.get((fragment.vector_size,), ir.MemRefType(source.type).element_type)
        loaded = [vector.load(kind, source, [i], alignment=alignment) for i in _indices(starts)]
        return _from_registers(loaded, fragment, ref.dtype)

    arg_types = plgpu.RefType(**_READ_ONLY), fragment.starts.layout
    return _inline(emit, arg_types, fragment.shape, fragment.layout, ref.dtype)(ref, starts)


def scatter(ref: Any, starts: Array, mask: Array, values: Array, fragment: Fragment) -> None:
    """The opposite of `gather`, for the vectors that `mask` picks."""
    alignment = fragment.vector_size * ref.dtype.itemsize

    def emit(_: Any, target: Any, starts: Any, mask: Any, values: Any) -> None:
        stores = zip(_indices(starts), _entries(mask), values.registers.flat, strict=True)
        for index, is_picked, value in stores:
            with mgpu.when(is_picked):
                vector.store(value, target, [index], alignment=alignment)

    arg_types = plgpu.RefType(), fragment.starts.layout, fragment.starts.layout, fragment.layout
    plgpu.inline_mgpu(arg_types=arg_types)(emit)(ref, starts, mask, values)


def spread(x: Array, fragment: Fragment) -> Array:
    """Repeats what has one entry for each thread, or one for each vector."""
    given = Fragment(x.size // Fragment().shape[0])

    def emit(_: Any, array: Any) -> Any:
        kind = ir.VectorType.get((fragment.vector_size,), array.mlir_dtype)
        repeats = fragment.num_vectors // given.num_vectors
        vectors = [vector.broadcast(kind, entry) for entry in _entries(array)]
        return _from_registers(vectors * repeats, fragment, x.dtype)

    return _inline(emit, (given.layout,), fragment.shape, fragment.layout, x.dtype)(x)


def reduce_in_thread(x: Array, fragment: Fragment, is_max: bool, fuses: bool = False) -> PerThread:
    """The sum or the largest of each thread's float32 entries.

    A sum that `fuses` takes any products that made them as multiply-adds.
    """
    add = functools.partial(arith.addf, fastmath=arith.FastMathFlags.contract if fuses else None)
    combine = arith.maximumf if is_max else add

    def emit(_: Any, array: Any) -> Any:
        total = functools.reduce(combine, _entries(array))
        as_vector = vector.broadcast(ir.VectorType.get((1,), total.type), total)
        return _from_registers([as_vector], Fragment(), x.dtype)

    return _inline(emit, (fragment.layout,), Fragment().shape, PER_THREAD)(x)


def shuffle(x: Array, fragment: Fragment, distance: int) -> Array:
    """Thread t gets the float32 entries of thread `t ^ distance`, which is in the same warp."""
    return _unary(lambda value: mgpu.utils.shfl_bfly(value, distance), x, fragment.layout)


def swap_vectors(x: Array, fragment: Fragment, distance: int) -> Array:
    """In each thread, vector i gets the entries of vector `i ^ distance`, at no cost."""
    order = np.arange(fragment.num_vectors) ^ distance

    def emit(_: Any, array: Any) -> Any:
        return _from_registers(list(array.registers[order]), fragment, x.dtype)

    return _inline(emit, (fragment.layout,), fragment.shape, fragment.layout, x.dtype)(x)


def _entries(array: Any) -> list[Any]:
    positions = range(array.layout.vec_size)
    return [vector.extract(x, [], [i]) for x in array.registers.flat for i in positions]


def _indices(array: Any) -> list[Any]:
    return [arith.index_castui(ir.IndexType.get(), x) for x in _entries(array)]


def _from_registers(registers: list[Any], fragment: Fragment, dtype: Any) -> Any:
    return mgpu.FragmentedArray(
        _registers=np.array(registers, object),
        _layout=fragment.layout.to_mgpu(),
        _is_signed=mgpu.utils.is_signed(dtype),
    )


def ptx(code: str, ref: Any = None, *scalars: Array) -> None:
    """Runs `code`, whose operands are the address of `ref` in shared memory, then the scalars."""
    refs = [] if ref is None else [ref]

    def emit(_: Any, *args: Any) -> None:
        operands = [mgpu.utils.memref_ptr(ref) for ref in args[: len(refs)]]
        operands += [scalar.registers.item() for scalar in args[len(refs) :]]
        constraints = "r," * len(refs) + "f," * len(scalars) + "~{memory}"
        # Unless it is convergent, LLVM may copy a barrier into branches that split a warp.
        llvm.inline_asm(None, operands, code, constraints, has_side_effects=True, convergent=True)

    arg_types = [plgpu.RefType()] * len(refs) + [plgpu.Layout.WG_SPLAT(())] * len(scalars)
    plgpu.inline_mgpu(arg_types=tuple(arg_types))(emit)(*refs, *scalars)


def _inline(
    emit: Callable[..., Any], arg_types: Any, shape: Any, layout: Any, dtype: Any = jnp.float32
) -> Any:
    result = plgpu.ShapeDtypeStruct(shape, dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=arg_types, return_type=result)(emit)
