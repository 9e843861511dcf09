import pytest


@pytest.mark.slow
def test_learned_filter_excludes_frames_similar_to_bad_examples(tmp_path, factory, prepare_dataset):
    def make_streaked_frame(seed):
        image = factory.make_tissue(seed)
        image[seed % 4 :: 4] //= 2
        return image

    for seed in range(100, 120):
        factory.save_file(tmp_path / f"examples/Good/{seed}.png", factory.make_tissue(seed))
        factory.save_file(tmp_path / f"examples/Bad/{seed}.png", make_streaked_frame(seed + 50))
    directory = factory.write_patients(tmp_path / "in")
    for patient in range(0, 10, 2):
        factory.save_file(directory / f"healthy/patient_{patient}/streaked.png", make_streaked_frame(patient + 300))
    result, dataset = prepare_dataset(directory, quality_examples=tmp_path / "examples")
    streaked_rows = dataset.table[dataset.table["source"].str.contains("streaked")]
    assert result.quality_filter.accuracy.low > 0.5
    assert len(dataset) - len(streaked_rows) == 20
    assert len(streaked_rows) < 5
    assert "train" not in set(streaked_rows["split"])
