import functools

import pytest

from tests.serve_app.text.answers.families import FAMILIES, Model, write_files


@pytest.fixture(scope="session")
def model_of(tiny, tmp_path_factory):
    @functools.cache
    def model_of(name):
        family = FAMILIES[name]
        return Model(family, write_files(family, tiny, tmp_path_factory.mktemp("family")))

    return model_of


@pytest.fixture(scope="session", params=FAMILIES)
def model(request, model_of):
    return model_of(request.param)
