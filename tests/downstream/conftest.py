from dataclasses import replace

import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def relabel_phantom(phantom):
    """Return a function that replaces the phantom's two labels."""

    def relabel_dataset(polyp_label, healthy_label):
        labels = phantom.table["label"].map({"polyp": polyp_label, "healthy": healthy_label})
        classes = tuple(sorted({*polyp_label.split("|"), *healthy_label.split("|")}))
        info = phantom.info.model_copy(update={"classes": classes})
        return replace(phantom, info=info, table=phantom.table.assign(label=labels))

    return relabel_dataset


@pytest.fixture(scope="session")
def two_center_phantom(phantom):
    """The phantom with a `centre` column and two user-defined columns."""
    patient_number = phantom.table["group"].str[-3:].astype(int)
    columns = {
        "Ward of Mercy": "Mercy 2",
        "centre": np.where(patient_number % 2, "North Clinic", "South Clinic"),
        "Age": (30 + patient_number).astype(str),
    }
    return replace(phantom, table=phantom.table.assign(**columns))


@pytest.fixture(scope="session")
def make_label_only_dataset(phantom):
    """Return a function that creates a dataset of labels, without masks or image files."""

    def create_dataset(labels):
        table = pd.DataFrame({"label": labels, "origin": "synthetic"})
        return replace(phantom, table=table, info=phantom.info.model_copy(update={"mask_classes": ()}))

    return create_dataset


@pytest.fixture(scope="session")
def read_samples():
    """Return a function that reads (image, mask, row) samples for `write_dataset`, with some columns replaced."""

    def read_dataset_samples(dataset, indices=None, **columns):
        rows = dataset.table.assign(**columns).to_dict("records")
        indices = range(len(dataset)) if indices is None else indices
        return [(dataset.read_image(index), dataset.read_mask(index), rows[index]) for index in indices]

    return read_dataset_samples
