import numpy as np
import pytest

from endosynth.downstream.comparison.subgroups import find_subgroups


def test_subgroups_cut_numeric_column_into_tertiles(two_center_phantom):
    assert list(find_subgroups(two_center_phantom, "age")) == ["30 to 39", "40 to 49", "50 to 59"]


@pytest.mark.parametrize("variable", ["AGE", "Center", "class", "lesion size"])
def test_subgroups_are_disjoint(two_center_phantom, variable):
    assert (np.sum(list(find_subgroups(two_center_phantom, variable).values()), 0) <= 1).all()


def test_lesion_size_subgroup_none_contains_healthy_frames(phantom):
    assert (find_subgroups(phantom, "lesion_size")["none"] == (phantom.table["label"] == "healthy")).all()
