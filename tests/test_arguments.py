from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pytest

import endosynth
from endosynth.arguments import check_arguments
from endosynth.report.result import Result


@check_arguments
def echo_arguments(path: str | Path = "", count: int = 0, scale: float | None = None, names: Sequence[str] = ()):
    return path, count, scale, names


def test_check_arguments_converts_results_and_numpy_values(tmp_path):
    values = echo_arguments(Result().set_output_directory(tmp_path), np.int64(3), 2, np.array(["a"]))
    assert repr(values) == repr((tmp_path.resolve(), 3, 2, ["a"]))


@pytest.mark.parametrize(
    ("name", "value"),
    [("path", None), ("path", np.zeros((2, 2))), ("count", "3"), ("count", True), ("count", 1.5), ("names", {"a": 1})],
)
def test_check_arguments_names_argument_of_wrong_type(name, value):
    with pytest.raises(endosynth.InputError, match=f"`{name}` must be .*, not {type(value).__name__}"):
        echo_arguments(**{name: value})
