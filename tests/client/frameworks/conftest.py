import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Trainers collect garbage in every run, which takes long over the frameworks' own objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def workers_without_jax(tmp_path_factory, monkeypatch):
    """Grain imports JAX where it can, which is most of the start of each worker that it spawns."""
    folder = tmp_path_factory.mktemp("without_jax")
    (folder / "jax.py").write_text("raise ModuleNotFoundError(name='jax')\n")
    monkeypatch.syspath_prepend(folder)
