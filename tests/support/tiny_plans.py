"""The settings of a study that takes seconds."""

import tomli_w

from endosynth.schema import deep_merge

TINY_COMPARISON = {
    "model": "probe",
    "size": 56,
    "views": 1,
    "steps": 2,
    "seeds": 1,
    "reviews": 1,
    "arms": ("real_strong", "real_plus_synthetic"),
}


def write_tiny_plan(path, **sections):
    """Write a configuration file with `sections`, whose `compare` section defaults to TINY_COMPARISON."""
    path.write_text(tomli_w.dumps(deep_merge({"compare": TINY_COMPARISON}, sections)))
    return path
