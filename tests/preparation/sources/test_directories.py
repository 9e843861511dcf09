"""Directories of images and masks, split lists and zip archives."""

import zipfile

import numpy as np
import pytest
from PIL import Image

from endosynth.data.dataset import Dataset
from endosynth.errors import InputError
from endosynth.io.images import read_image
from endosynth.preparation.prepare import prepare


@pytest.mark.slow
def test_prepare_reads_every_image_mode_and_size(tmp_path, factory, prepare_dataset):
    suffix_by_mode = {"L": "png", "LA": "png", "P": "png", "RGBA": "png", "CMYK": "jpg"}
    for index, (mode, suffix) in enumerate(suffix_by_mode.items()):
        image = Image.fromarray(factory.make_tissue(index, 384, 288)).convert(mode)
        path = factory.save_file(tmp_path / f"in/{index}.{suffix}", image)
        assert np.abs(read_image(path, mode).astype(int) - np.array(image.convert("RGB"))).mean() < 2
    factory.save_file(tmp_path / "in/5.jpg", factory.make_tissue(5, 1920, 1080))
    _, dataset = prepare_dataset(tmp_path / "in")
    assert [dataset.read_image(index).shape for index in range(6)] == [(288, 384, 3)] * 5 + [(288, 512, 3)]


@pytest.mark.slow
def test_prepare_keeps_grayscale_images(tmp_path, factory, prepare_dataset):
    for index in range(8):
        factory.save_file(tmp_path / f"in/{index}.png", factory.make_tissue(index)[..., 1])
    result, dataset = prepare_dataset(tmp_path / "in")
    assert result.images == 8
    assert (dataset.read_image(0)[..., 0] == factory.make_tissue(0)[..., 1]).all()


@pytest.fixture
def rotated_input(tmp_path, factory):
    """An input whose image is stored sideways with an EXIF orientation. The test adds the mask."""
    upright = factory.make_tissue(0)
    upright[factory.make_disc() > 0] = (250, 200, 60)
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: rotate 90 degrees clockwise
    factory.save_file(tmp_path / "in/images/a.jpg", np.rot90(upright), exif=exif, quality=95)
    return tmp_path / "in"


@pytest.mark.slow
def test_prepare_aligns_exif_rotated_image_with_upright_mask(rotated_input, factory, prepare_dataset):
    factory.save_file(rotated_input / "masks/a.png", factory.make_disc())
    _, dataset = prepare_dataset(rotated_input, split=False)
    assert ((dataset.read_image(0)[..., 1] > 175) == (dataset.read_mask(0) == 1)).mean() > 0.99


def test_prepare_rejects_mask_that_ignores_exif_rotation(rotated_input, factory, prepare_dataset):
    factory.save_file(rotated_input / "masks/a.png", np.rot90(factory.make_disc()))
    with pytest.raises(InputError, match=r"images/a\.jpg is 48x64,? but the image is 64x48.*EXIF"):
        prepare_dataset(rotated_input, split=False)


@pytest.mark.slow
def test_prepare_lists_all_problems_and_skips_them_on_request(tmp_path, factory):
    mask_heights = {"a b (1)": 5, "é [2]": 6, "c.v2": 7, "no mask": 0, "truncated": 9, "f": 10, "g": 11}
    for index, (name, height) in enumerate(mask_heights.items()):
        factory.save_file(tmp_path / f"in/Images/{name}.JPG", factory.make_tissue(index))
        if height:
            mask = np.zeros((48, 64), np.uint8)
            mask[:height] = 255
            factory.save_file(tmp_path / f"in/Masks/{name}_mask.png", mask)
    truncated = tmp_path / "in/Images/truncated.JPG"
    truncated.write_bytes(truncated.read_bytes()[:-150])
    factory.save_file(tmp_path / "in/Images/.DS_Store", b"\0")
    factory.save_file(tmp_path / "in/__MACOSX/Images/._f.JPG", b"\0")
    with pytest.raises(InputError, match=r"(?s)\(2\).*no mask.JPG has no mask.*truncated.JPG cannot be read"):
        prepare(tmp_path / "in", tmp_path / "out")

    result = prepare(tmp_path / "in", tmp_path / "out", skip_bad=True)  # the failed run released the directory
    assert result.left_out == {"cannot be used": 2}
    dataset = Dataset.open(result.path)
    actual = {source: dataset.read_mask(index)[:, 30].sum() for index, source in enumerate(dataset.table["source"])}
    valid_names = mask_heights.keys() - {"no mask", "truncated"}
    assert actual == {f"Images/{name}.JPG": mask_heights[name] for name in valid_names}


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/7.jpg", "binary_masks/7.png"),
        ("PolypImages/7.jpg", "PolypMasks/7.png"),
        ("train_images/7.jpg", "train_masks_png/7.png"),
        ("images/img_7.jpg", "Ground Truth Masks/mask_7.png"),
        ("7_image.jpg", "7_mask.png"),
        ("7.jpg", "mask_7.png"),
    ],
)
def test_read_directories_pairs_image_with_mask(tmp_path, factory, image, mask):
    factory.save_file(tmp_path / image, factory.make_tissue(0))
    factory.save_file(tmp_path / mask, factory.make_disc())
    (record,) = factory.read_source(tmp_path).records
    assert (record.name, record.mask_path, record.labels) == (image, tmp_path / mask, ())


def test_read_directories_reports_two_images_for_one_mask(tmp_path, factory):
    for index, name in enumerate(["images/a.jpg", "images/a.png", "masks/a.png"]):
        factory.save_file(tmp_path / name, factory.make_disc() if index else factory.make_tissue(0))
    assert "share a name" in factory.read_source(tmp_path).problems[0]


def test_read_directories_reports_unsupported_media(tmp_path, factory):
    factory.save_file(tmp_path / "a.png", factory.make_tissue(0))
    factory.save_file(tmp_path / "b.HEIC", b"x")
    source = factory.read_source(tmp_path)
    assert source.excluded == [("b.HEIC", "file type not read")]


@pytest.mark.parametrize(
    "line", ["polyp/1.png", "C:\\data\\Polyp\\1.PNG", "polyp/1.png 1", "./polyp/1", "polyp/1.png,x"]
)
def test_split_list_resolves_file_references(tmp_path, factory, line):
    for label in ("normal", "polyp"):
        factory.save_file(tmp_path / label / "1.png", factory.make_tissue(0))
    factory.save_file(tmp_path / "test_list.txt", f"{line}\n1.png\n")
    source = factory.read_source(tmp_path)
    assert [record.split for record in source.records] == ["", "test"]
    assert source.problems == ["test_list.txt: '1.png' matches 2 files. Include its directory."]


@pytest.mark.parametrize(("name", "message"), [("empty", "contains no images"), ("absent", "does not exist")])
def test_prepare_rejects_empty_or_missing_input(tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=message):
        prepare(tmp_path / name, tmp_path / "out")


@pytest.mark.slow
def test_zip_gives_same_dataset_as_directory(tmp_path, factory, prepare_dataset):
    directory = factory.write_patients(tmp_path / "in")
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        for path in directory.rglob("*.png"):
            archive.write(path, path.relative_to(directory))
    _, expected = prepare_dataset(directory)
    result, actual = prepare_dataset(tmp_path / "in.zip")
    assert actual.compute_digest() == expected.compute_digest()
    assert not [path for path in result.path.glob(".*") if path.is_dir()]  # the extracted files were removed


@pytest.mark.slow
def test_zip_with_undeclared_utf8_keeps_class_names(tmp_path, factory, prepare_dataset):
    directory = factory.write_patients(tmp_path / "in")
    zip_path = tmp_path / "in.zip"
    # zipfile declares UTF-8 for non-ASCII names, so write an ASCII placeholder of the same length and replace it.
    with zipfile.ZipFile(zip_path, "w") as archive:
        for path in directory.rglob("*.png"):
            archive.write(path, str(path.relative_to(directory)).replace("polyp", "l@@sion"))
    zip_path.write_bytes(zip_path.read_bytes().replace(b"l@@sion", "lésion".encode()))
    result, _ = prepare_dataset(zip_path)
    assert result.classes == ("healthy", "lésion")


@pytest.mark.parametrize("name", ["../../../escaped.png", "..\\..\\..\\escaped.png", "{directory}/escaped.png"])
def test_zip_with_path_traversal_is_rejected(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        archive.writestr(name.format(directory=tmp_path), b"x")
    with pytest.raises(InputError, match="outside the extraction directory"):
        prepare(tmp_path / "in.zip", tmp_path / "out")
    assert not list(tmp_path.rglob("*escaped*"))


@pytest.fixture
def zip_path(tmp_path):
    """An archive that unpacks to 2 MB."""
    with zipfile.ZipFile(tmp_path / "in.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", bytes(2_000_000))
    return tmp_path / "in.zip"


def test_zip_over_size_limit_is_rejected(tmp_path, zip_path):
    with pytest.raises(InputError, match=r"unpacks to 0\.002 GB"):
        prepare(zip_path, tmp_path / "out", max_unpacked_gb=0.001)


def test_truncated_zip_is_rejected(tmp_path, zip_path):
    zip_path.write_bytes(zip_path.read_bytes()[:500])
    with pytest.raises(InputError, match="cannot be unpacked"):
        prepare(zip_path, tmp_path / "out")
