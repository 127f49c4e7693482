import jax
import pytest


@pytest.fixture
def two_passes(monkeypatch):
    """Makes even a small example too large for one launch."""
    monkeypatch.setattr("gpulosses._dice.backends._MAX_ENTRIES_IN_ONE_LAUNCH", 0)
    with jax.make_user_context(None)("two passes"):  # Keeps what is traced here from other tests.
        yield
