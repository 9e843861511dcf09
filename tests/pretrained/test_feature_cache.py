import torch

from endosynth.pretrained.feature_cache import extract_features


def extract_doubles(values, cache_directory, extractor_name="double"):
    """Return twice each of `values`, computed through the cache, and the values that had to be loaded."""
    loaded_values = []

    def load_input(index):
        loaded_values.append(values[index])
        return torch.tensor([float(values[index])])

    features = extract_features(
        [str(value) for value in values],
        load_input,
        lambda batch: 2 * batch,
        cache_directory=cache_directory,
        extractor_id=(extractor_name,),
        description="Testing",
    )
    return features.vectors[:, 0].tolist(), sorted(loaded_values)


def test_extract_features_computes_each_key_once(tmp_path):
    values = list(range(70))
    assert extract_doubles(values, tmp_path) == ([2 * value for value in values], values)
    assert extract_doubles([69, 100, 3, 100], tmp_path) == ([138, 200, 6, 200], [100])


def test_extract_features_separates_extractors(tmp_path):
    extract_doubles([1], tmp_path)
    assert extract_doubles([1], tmp_path, "other") == ([2], [1])
