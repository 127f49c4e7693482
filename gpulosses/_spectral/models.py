"""The norms of Equinox modules. Import this on demand: `import gpulosses` must not need Equinox."""

from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from gpulosses._spectral.lanczos import top_by_lanczos
from gpulosses._spectral.scaling import as_inexact

Module = eqx.Module
Convolution = eqx.nn.Conv | eqx.nn.ConvTranspose


@eqx.filter_jit
def module_norm(module: Any, like: PyTree, num_steps: int, key: PRNGKeyArray) -> Array:
    widened = jax.tree.map(lambda x: as_inexact(x) if eqx.is_inexact_array(x) else x, module)
    like = jax.eval_shape(lambda x: jax.tree.map(as_inexact, x), like)
    return top_by_lanczos(widened, like, num_steps, key).value
