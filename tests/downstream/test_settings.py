import pytest

from endosynth.downstream.settings import CompareSettings


@pytest.mark.parametrize(("image_count", "expected"), [(2, 128), (25, 12), (1000, 2)])
def test_view_count_increases_for_small_datasets(image_count, expected):
    assert CompareSettings(views=2, least_views=300).get_view_count(image_count) == expected


def test_grid_converts_epochs_to_steps():
    assert CompareSettings(epochs=(1, 3), batches=(4,)).get_grid(10) == [(3, 4), (8, 4)]
