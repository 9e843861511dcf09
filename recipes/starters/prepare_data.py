"""Build the training data of a bundled model: `python recipes/starters/prepare_data.py {gi,laparoscopy} DATA OUT`.

DATA is the directory of public datasets that the benchmarks use. The dataset to train on is written to OUT/training.
"""

import sys
from pathlib import Path

from gi_data import build_gi_dataset
from laparoscopy_data import build_laparoscopy_dataset

BUILDERS = {"gi": build_gi_dataset, "laparoscopy": build_laparoscopy_dataset}

if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in BUILDERS:
        raise SystemExit(__doc__)
    BUILDERS[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
