"""The bundled models, by the names that are accepted wherever a model directory is. Does not load PyTorch."""

from dataclasses import dataclass
from pathlib import Path

from endosynth.errors import InputError
from endosynth.migration.engines import V1_STARTER

DEFAULT_STARTER = "starter"
GI_STARTER = "starter:gi"
LAPAROSCOPY_STARTER = "starter:laparoscopy"

_STARTERS_DIRECTORY = Path(__file__).parents[1] / "starter"


@dataclass(frozen=True)
class Starter:
    directory: Path
    label: str | None = None  # if set, only images of this class are generated, without a label


STARTERS = {
    DEFAULT_STARTER: Starter(_STARTERS_DIRECTORY / "gi", label="polyp"),
    GI_STARTER: Starter(_STARTERS_DIRECTORY / "gi"),
    LAPAROSCOPY_STARTER: Starter(_STARTERS_DIRECTORY / "laparoscopy"),
    V1_STARTER: Starter(_STARTERS_DIRECTORY / "polyp"),  # the parent of stored runs and models
}
AUTOMATIC_STARTERS = (GI_STARTER, LAPAROSCOPY_STARTER)  # the candidates of `run --from auto`


def find_starter(model: str | Path) -> Starter | None:
    """Return the bundled model that the string `model` names, or None if `model` is a path.

    Raises InputError if `model` has the form "starter:NAME" and is neither a bundled model nor a directory.
    """
    if not isinstance(model, str):
        return None
    if model in STARTERS:
        return STARTERS[model]
    if model.startswith(f"{DEFAULT_STARTER}:") and not Path(model).is_dir():
        raise InputError(f"There is no bundled model called {model!r}. Choose from: {', '.join(STARTERS)}.")
    return None
