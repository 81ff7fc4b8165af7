import pytest
from hypothesis import given
from hypothesis import strategies as st

from contracts.cache_kinds import FullCache, StateCache, WindowCache
from kv.layout import (
    blocks_needed,
    cache_groups,
    longest_context,
    pages_of_layer,
    place_layers,
    requests_at_once,
    tokens_held,
)

FULL, WINDOW = FullCache(), WindowCache(1024)
models = st.lists(st.sampled_from([FULL, WINDOW, WindowCache(128)]), min_size=1, max_size=80)


def every_nth_is_full(nth, layers):
    return [WINDOW if (layer + 1) % nth else FULL for layer in range(layers)]


@pytest.mark.parametrize(
    ("kinds", "full", "window", "layers_in_a_block"),
    [
        ([FULL] * 32, 1, 0, 32),
        ([WINDOW] * 32, 0, 1, 32),
        (every_nth_is_full(2, 24), 1, 1, 12),
        (every_nth_is_full(6, 48), 1, 5, 8),
        (every_nth_is_full(6, 62), 1, 5, 11),
        ([FULL] * 21 + [WINDOW] * 7, 3, 1, 7),
    ],
    ids=["llama", "mistral", "gpt-oss", "gemma-3-12b", "gemma-3-27b", "qwen2"],
)
def test_layers_are_dealt_into_few_groups_with_little_waste(kinds, full, window, layers_in_a_block):
    groups = cache_groups(kinds)
    assert groups == (FULL,) * full + (WINDOW,) * window
    places = place_layers(groups, kinds, [2] * len(kinds))
    assert max(place.pages.stop for place in places) == 2 * layers_in_a_block


@pytest.mark.parametrize(
    ("layers", "window", "pages"), [(30, 9, 6), (60, 10, 10)], ids=["gemma-4-26b", "gemma-4-31b"]
)
def test_full_layers_of_half_the_width_take_half_the_pages(layers, window, pages):
    kinds = every_nth_is_full(6, layers)
    page_counts = [pages_of_layer([1024 if kind == FULL else 2048] * 2, 2048) for kind in kinds]
    groups = cache_groups(kinds, page_counts=page_counts)
    assert groups == (FULL,) + (WINDOW,) * window
    assert max(place.pages.stop for place in place_layers(groups, kinds, page_counts)) == pages


@given(models, st.integers(0, 80))
def test_each_layer_of_a_stage_has_a_place_of_its_own_in_a_group_of_its_kind(kinds, cut):
    groups = cache_groups(kinds)
    assert len(groups) <= 6
    for stage in (kinds[:cut], kinds[cut:]):
        page_counts = [1 + layer % 2 for layer in range(len(stage))]
        places = place_layers(groups, stage, page_counts)
        assert len({(place.group, place.index) for place in places}) == len(stage)
        taken = {(place.group, page) for place in places for page in place.pages}
        assert len(taken) == sum(page_counts)
        assert [groups[place.group] for place in places] == stage


def test_only_full_groups_limit_the_context_once_the_window_and_a_chunk_fit():
    window_blocks = 1024 // 16 + 512 // 16 + 1
    assert blocks_needed([WINDOW], 10**6, 16, 512) == window_blocks
    assert longest_context([WINDOW], window_blocks, 16, 512, 10**6) == 10**6
    assert longest_context([WINDOW], 50, 16, 512, 10**6) == 800
    assert longest_context([FULL], 1000, 16, 512, 10**6) == 16_000
    assert longest_context([FULL, WINDOW], 1000 + window_blocks, 16, 512, 10**6) == 16_000


@given(models, st.integers(0, 3000), st.sampled_from([1, 16]), st.sampled_from([1, 700]))
def test_the_longest_context_fits_and_one_more_token_does_not(kinds, blocks, block_size, chunk):
    groups = cache_groups(kinds)
    tokens = longest_context(groups, blocks, block_size, chunk, 20_000)
    assert blocks_needed(groups, tokens, block_size, chunk) <= blocks
    assert tokens == 20_000 or blocks_needed(groups, tokens + 1, block_size, chunk) > blocks


def test_windows_let_more_long_requests_run_at_once():
    assert requests_at_once([FULL], 10_000, 16_000, 16, 512) == 10
    assert requests_at_once([WINDOW], 10_000, 16_000, 16, 512) == 153
    assert requests_at_once([FULL], 999, 16_000, 16, 512) == 0
    assert tokens_held([FULL, WINDOW], 10_000, 16) == 80_000


def test_recurrent_layers_share_one_state_in_the_last_group():
    kinds = [StateCache(), StateCache(), FULL] * 2
    groups = cache_groups(kinds, state_blocks=7)
    assert groups == (FULL, StateCache(7))
    places = place_layers(groups, kinds, [0, 0, 2] * 2, [256, 100, 0] * 2)
    assert [place.group for place in places] == [1, 1, 0] * 2
    assert [place.first_word for place in places if place.group] == [0, 256, 384, 640]
    assert [place.pages for place in places if not place.group] == [range(2), range(2, 4)]


def test_each_request_is_counted_with_three_states():
    groups = [FULL, StateCache(100)]
    assert blocks_needed(groups, 1600, 16, 512) == 400
    assert requests_at_once(groups, 10_000, 1600, 16, 512) == 25
    assert longest_context(groups, 400, 16, 512, 10**6) == 1600
    assert longest_context(groups, 300, 16, 512, 10**6) == 0
