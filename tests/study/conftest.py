import pytest


@pytest.fixture(scope="session")
def few_frames(phantom):
    """About the smallest subset on which a complete study runs: in each split, one frame from a few patients."""
    first_frames = phantom.table.drop_duplicates(["group", "label"])
    max_per_label = first_frames["split"].map({"train": 6, "val": 3, "test": 3})
    position_in_label = first_frames.groupby(["split", "label"]).cumcount()
    return phantom.select(first_frames.index[position_in_label < max_per_label])
