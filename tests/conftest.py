import pytest

from inferdiff.models.tiny import write_tiny


@pytest.fixture
def tiny_folder(tmp_path):
    """Writes a tiny model with changes to its config, as a user's own checkpoint."""

    def write(model_type="llama", name="model", seed=0, **changes):
        write_tiny(model_type, seed, tmp_path / name, **changes)
        return tmp_path / name

    return write
