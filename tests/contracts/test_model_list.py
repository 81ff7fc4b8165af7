import pytest

from contracts.errors import StartupError
from contracts.model_list import parse_models


def test_entries_take_what_stands_beside_the_list_unless_they_say_otherwise():
    entries = ["a", {"Model": "b", "max-model-len": "8K", "data_parallel_size": 2}]
    first, second = parse_models({"Models": entries, "max_model_len": 100, "api-key": "k"})
    assert (first.names, first.max_model_len, first.data_parallel_size) == (["a"], 100, 1)
    assert (second.names, second.max_model_len, second.data_parallel_size) == (["b"], 8192, 2)
    assert first.api_key == second.api_key != []


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"models": []}, "models must be a list"),
        ({"models": {"model": "a"}}, "models must be a list"),
        ({"models": ["a"], "model": "b"}, "model goes in each entry"),
        ({"models": ["a", 5]}, "entry 2 of models: It must be"),
        ({"models": [{"dtype": "half"}]}, "entry 1 of models: The setting model is required"),
        ({"models": [{"model": "a", "api-key": "k"}]}, "api_key is for the whole server"),
        ({"models": [{"model": "a", "num_replicas": 2}]}, "Set data_parallel_size"),
        ({"models": ["a", {"model": "b", "served_model_name": ["b", "a"]}]}, "named a"),
    ],
)
def test_a_bad_list_is_explained(args, message):
    with pytest.raises(StartupError, match=message):
        parse_models(args)
