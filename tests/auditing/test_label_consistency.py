import numpy as np
import torch

from endosynth.auditing.label_consistency import EmbeddedDataset, check_label_consistency
from endosynth.data.dataset import Dataset, DatasetInfo
from endosynth.io.tensors import save_tensors
from endosynth.pretrained.feature_cache import CachedFeatures

TRIPLETS = ("hook,dissect,liver", "grasper,retract,gut", "hook,dissect,gut", "clipper,clip,duct")
PARTS = sorted({part for triplet in TRIPLETS for part in triplet.split(",")})


def test_label_check_accepts_unseen_triplet_of_known_parts(rng, tmp_path):
    def make_embedded(name, true_ids, labeled_ids, splits):
        """Write features that encode the parts of `true_ids`, and label them with `labeled_ids`."""
        has_part = np.array([[part in TRIPLETS[index].split(",") for part in PARTS] for index in true_ids])
        tokens = 8 * has_part[:, None] + rng.normal(size=(len(true_ids), 2, len(PARTS)))
        tensors = {str(index): torch.tensor(image_tokens) for index, image_tokens in enumerate(tokens)}
        path = tmp_path / f"{name}.safetensors"
        save_tensors(path, tensors)
        rows = [{"label": TRIPLETS[index], "split": split} for index, split in zip(labeled_ids, splits, strict=True)]
        dataset = Dataset.create(tmp_path / name, DatasetInfo(classes=TRIPLETS), rows)
        return EmbeddedDataset(dataset, CachedFeatures([(path, key) for key in tensors]))

    splits = np.repeat(["train", "val", "test"], [120, 60, 60])
    real_ids = rng.choice([0, 1, 3], len(splits))
    generated = make_embedded("generated", [0, 2, 0], [0, 2, 3], ["train"] * 3)
    real = make_embedded("real", real_ids, real_ids, splits)
    agreement, summary = check_label_consistency(generated, real, rng)["triplet"]
    assert (agreement < summary.threshold).tolist() == [False, False, True]
