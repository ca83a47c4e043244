import pytest

import weightcast
from support.language_models import family_weights, save_language_model


@pytest.fixture
def output(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def convert(tmp_path, output):
    def to_gguf(config, arrays=None, **options):
        source = save_language_model(tmp_path / "source", arrays or family_weights(config), **config)
        return weightcast.convert(source, output, **options)

    return to_gguf
