"""The layout of a run's output directory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from endosynth.errors import InputError

PLAN_FILE = "study.toml"
RESULTS_FILE = "results.json"
READERS_FILE = "readers.json"

# Subdirectories of a model directory.
PREVIEWS_DIRECTORY = "previews"
CHECKPOINTS_DIRECTORY = "checkpoints"

_GENERATORS_DIRECTORY = "generators"


@dataclass(frozen=True)
class RunDirectory:
    """Paths within the output of `run`, or of a command that writes some of the same stages. Creates no files."""

    root: Path

    @property
    def data(self) -> Path:
        """The prepared real dataset."""
        return self.root / "data"

    @property
    def model(self) -> Path:
        """The trained generator."""
        return self.root / "model"

    @property
    def synthetic(self) -> Path:
        """The generated dataset."""
        return self.root / "synthetic"

    @property
    def unannotated(self) -> Path:
        """The generated dataset before `annotate` adds masks, for generators that produce none."""
        return self.root / "drawn"

    @property
    def audit(self) -> Path:
        return self.root / "audit"

    @property
    def comparison(self) -> Path:
        return self.root / "comparison"

    @property
    def cache(self) -> Path:
        """Intermediate files that are deleted when the command finishes."""
        return self.root / "cache"

    @property
    def feature_cache(self) -> Path:
        return self.cache / "features"

    @property
    def plan_file(self) -> Path:
        return self.root / PLAN_FILE

    @property
    def results_file(self) -> Path:
        return self.root / RESULTS_FILE

    @property
    def readers_file(self) -> Path:
        """The shareable results of the latest reader study on this run's images."""
        return self.root / READERS_FILE

    def get_part_directory(self, mode: str) -> Path:
        """Return the directory for the images of one generation mode, in a run that combines two modes."""
        return self.root / f"part-{mode}"

    def get_refit_run(self, split_name: str) -> Self:
        """Return the nested run that retrains the generator on one fold or training-set size."""
        return type(self)(self.root / "refits" / split_name)

    def get_generator_run(self, name: str) -> Self:
        """Return the nested run of one generator, in a run that ranks several."""
        return type(self)(self.root / _GENERATORS_DIRECTORY / name)

    def list_generator_runs(self) -> list[Self]:
        """Return the nested generator runs that have a model directory. A single-generator run has none."""
        runs = [type(self)(path) for path in sorted(self.root.glob(f"{_GENERATORS_DIRECTORY}/*"))]
        return [run for run in runs if run.model.exists()]

    def check_single_generator(self) -> None:
        """Raise `InputError`, listing the nested runs, if this run ranks several generators."""
        runs = self.list_generator_runs()
        if runs:
            choices = ", ".join(str(run.root) for run in runs)
            raise InputError(f"{self.root} is a run of several generators. Pass one of: {choices}.")
