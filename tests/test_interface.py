"""What every public function owes its reader, and a caller who slips."""

import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpulosses

pytestmark = pytest.mark.across_versions

FUNCTIONS = [
    name
    for name in gpulosses.__all__
    if name not in ("BroadcastWarning", "RankTest", "TokenStatistics", "nn")
]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_has_every_argument_the_result_and_an_example(name):
    function = getattr(gpulosses, name)
    sections = re.split(r"^(\w+):$", inspect.getdoc(function), flags=re.MULTILINE)
    assert sections[1::2][:3] == ["Args", "Returns", "Examples"]
    documented = re.findall(r"^    (\w+):", sections[2], re.MULTILINE)
    assert documented == list(inspect.signature(function).parameters)
    assert f"gpulosses.{name}" in sections[6]


@pytest.mark.parametrize("name", [x for x in FUNCTIONS if x != "explain"])  # It passes them on.
def test_wrong_arguments_raise_the_usual_type_error(name):
    function = getattr(gpulosses, name)
    with pytest.raises(
        TypeError, match=rf"^{name}\(\) got an unexpected keyword argument 'reduce'"
    ):
        function(1.0, reduce="mean")
    with pytest.raises(TypeError, match=rf"^{name}\(\) takes .* but 20 were given"):
        function(*["mean"] * 20)
    with pytest.raises(TypeError, match=rf"^{name}\(\) missing \d required"):
        function()


def test_version_and_lazy_layers():
    assert re.fullmatch(r"\d+\.\d+\.\d+", gpulosses.__version__)
    assert "nn" in dir(gpulosses) and not hasattr(gpulosses, "nnn")


def test_functions_pickle_by_their_public_names():
    for name in FUNCTIONS:
        pickled = pickle.dumps(getattr(gpulosses, name))
        assert b"gpulosses._" not in pickled and pickle.loads(pickled) is getattr(gpulosses, name)


def test_pickles_of_the_first_release_load_in_a_new_process():
    program = "import pickle, sys; print(*(f.__name__ for f in pickle.load(sys.stdin.buffer)))"
    pickled = (Path(__file__).parent / "data" / "functions.pickle").read_bytes()
    options = {"input": pickled, "cwd": Path(__file__).parents[1]}
    names = subprocess.check_output([sys.executable, "-c", program], **options).decode().split()
    assert len(names) == 53 and set(names) < set(FUNCTIONS)
