import pytest

from endosynth.errors import InputError
from endosynth.preparation.settings import PrepareSettings
from endosynth.schema import deep_merge


@pytest.mark.parametrize(
    ("values", "expected_line"),
    [
        ({"sise": 64}, "sise: Unknown key. Check its spelling and its section."),
        ({"size": 1}, "size: Input should be greater than or equal to 32"),
        ({"fold": 2}, "--fold 2 selects one of the --folds. Set --folds to at least 2."),
    ],
)
def test_validate_input_reports_only_key_and_cause(values, expected_line):
    with pytest.raises(InputError) as error:
        PrepareSettings.validate_input(values, "The configuration")
    assert str(error.value) == f"The configuration is not valid:\n  {expected_line}"


def test_deep_merge_recurses_and_ignores_none():
    merged = deep_merge({"seed": 1, "scene": {"steps": 2, "batch": 3}}, {"seed": None, "scene": {"steps": 4}})
    assert merged == {"seed": 1, "scene": {"steps": 4, "batch": 3}}
