"""Meshes of CPU devices, and what a compiled program sends between them."""

import math
import re

import jax
from jax.sharding import AxisType

AXIS_TYPES = [AxisType.Auto, AxisType.Explicit]
_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def mesh_of(axis_type=AxisType.Auto, **sizes):
    sizes = sizes or {"batch": 4}
    types = (axis_type,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices("cpu"))


def put(mesh, specs, arrays):
    return jax.device_put(tuple(arrays), tuple(jax.NamedSharding(mesh, spec) for spec in specs))


def exchanged(compiled):
    """The kind of collective and the number of entries, for each array that one delivers."""
    return [
        (kind, math.prod(map(int, re.findall(r"\d+", shape))))
        for types, kind in _COLLECTIVE.findall(compiled.as_text())
        for shape in re.findall(r"\w+\[([\d,]*)\]", types)
    ]
