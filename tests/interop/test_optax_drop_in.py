import inspect
import os
import subprocess
import sys
from pathlib import Path

import optax.losses
import pytest

import gpulosses

NAMES = [name for name in dir(optax.losses) if not name.startswith("_")]
TEST_FILES = sorted(Path(optax.losses.__file__).parent.glob("*_test.py"))


@pytest.mark.parametrize("name", NAMES)
def test_takes_optax_arguments_in_optax_order(name):
    def arguments(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    theirs, ours = arguments(optax.losses), arguments(gpulosses)
    assert [argument for argument in ours if argument in theirs] == theirs
    assert all(a[1] == inspect.Parameter.KEYWORD_ONLY for a in ours if a not in theirs)


@pytest.mark.parametrize("third", range(3))
@pytest.mark.slow
def test_optax_own_tests_pass(third, tmp_path):
    """In another process, since they need JAX's default settings and patch optax."""
    here = Path(__file__).parent
    search_path = os.pathsep.join([str(here), str(here.parents[1]), *sys.path])
    command = [sys.executable, "-m", "pytest", "-q", "-p", "optax_suite", "--pyargs"]
    run = subprocess.run(
        [*command, *(f"optax.losses.{path.stem}" for path in TEST_FILES[third::3])],
        cwd=tmp_path,
        # Some of them compare with float32 products, which a GPU's default is not.
        env={**os.environ, "PYTHONPATH": search_path, "JAX_DEFAULT_MATMUL_PRECISION": "highest"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout
