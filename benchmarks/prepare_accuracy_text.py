"""The text removal checks of `prepare_accuracy.py`."""

import re
import subprocess
from difflib import SequenceMatcher
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from endosynth.imaging.inpainting import inpaint_holes
from endosynth.imaging.resize import limit_image_size
from endosynth.imaging.text_detection.detector import detect_text
from endosynth.io.file_tree import FileTree
from endosynth.preparation.convert import convert_sources
from endosynth.preparation.opening import open_images
from endosynth.preparation.settings import PrepareSettings
from endosynth.preparation.sources.options import ReadOptions
from endosynth.preparation.sources.registry import read_sources

FONTS = ["DejaVuSans", "DejaVuSansMono-Bold", "LiberationSerif-Regular", "FreeSans", "FreeMonoBold", "FreeSerifBold"]
NAMES = ["HANSEN Maria", "Okafor Daniel", "SCHMIDT PETER", "Tanaka Yuki", "Garcia Lucia", "Nowak Anna", "BROWN James"]
TEXT_COLORS = ["white", "white", "white", "yellow", "cyan", "#d8d8d8"]
MIN_LEGIBLE_CHARACTERS = 5
HELD_OUT_FONTS = ["FreeSans", "FreeSansBold", "FreeMonoBold", "FreeSerif", "FreeSerifBold"]
MAX_LEAK_COVERAGE = 0.8  # a name counts as leaked if at most this fraction of its strokes is masked


class TextStyle(NamedTuple):
    """The ranges from which the appearance of a name is sampled."""

    font_size: tuple[int, int] = (12, 26)
    opacity: tuple[float, float] = (1, 1)
    angle: tuple[float, float] = (0, 0)  # degrees, in either direction
    colors: tuple[str, ...] = tuple(TEXT_COLORS)
    is_over_instrument: bool = False


HARD_TEXT_STYLES = {
    "faint": TextStyle(colors=("#a0a0a0", "#b4b4b4", "#c8c8c8")),
    "translucent": TextStyle(opacity=(0.3, 0.6)),
    "small": TextStyle(font_size=(8, 11)),
    "over an instrument": TextStyle(is_over_instrument=True),
    "tilted": TextStyle(angle=(2, 10)),
    "tilted and translucent": TextStyle(angle=(2, 10), opacity=(0.3, 0.6)),
}


def binarize_for_ocr(image):
    """Yield enlarged binary images that separate bright strokes from the tissue."""
    green = cv2.resize(image, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)[..., 1]
    strokes = cv2.morphologyEx(green, cv2.MORPH_TOPHAT, np.ones((15, 15), np.uint8))
    for is_text in (green > 200, strokes > 60, strokes > 25):
        yield np.where(is_text, 0, 255).astype(np.uint8)


def check_legibility(image, lines):
    """Return, for each of `lines`, whether OCR reads five consecutive characters of it."""
    is_legible = [False] * len(lines)
    command = ["tesseract", "stdin", "stdout", "--psm", "11", "-c", "tessedit_do_invert=0"]
    for binary_image in binarize_for_ocr(image):
        _, encoded = cv2.imencode(".pgm", binary_image)
        process = subprocess.run(command, input=encoded.tobytes(), capture_output=True, check=True)
        recognized_text = re.sub(r"\W", "", process.stdout.decode().lower())
        for index, line in enumerate(lines):
            matcher = SequenceMatcher(None, re.sub(r"\W", "", line.lower()), recognized_text, autojunk=False)
            is_legible[index] |= matcher.find_longest_match().size >= MIN_LEGIBLE_CHARACTERS
        if all(is_legible):
            break
    return is_legible


def add_name_and_date(image, rng):
    """Write a random name into the top half of a Pillow image and a date into the bottom half. Return both."""
    date = f"{rng.integers(1, 29):02}{rng.choice(list('/.-'))}{rng.integers(1, 13):02}/19{rng.integers(30, 99)}"
    lines = [str(rng.choice(NAMES)), date]
    canvas = ImageDraw.Draw(image)
    for line_index, line in enumerate(lines):
        font_size = max(12, int(min(image.size) * rng.uniform(0.025, 0.085)))
        font = ImageFont.truetype(f"{rng.choice(FONTS)}.ttf", font_size)
        left = rng.uniform(0, image.width - canvas.textlength(line, font))
        top = line_index * image.height / 2 + rng.uniform(0, image.height / 2 - 1.3 * font_size)
        canvas.text((left, top), line, str(rng.choice(TEXT_COLORS)), font)
    return lines


def list_kvasir_test_frames(data_directory):
    names = (data_directory / "kvasir-seg/Data-split/val.txt").read_text().split()
    return [data_directory / f"kvasir-seg/images/{name}.jpg" for name in names]


def measure_text_removal(data_directory, work_directory, frame_count=48):
    """Add names and dates to real frames, and count those that OCR reads before and after cleaning."""
    rng = np.random.default_rng(1)
    paths_by_dataset = [
        list_kvasir_test_frames(data_directory),
        sorted(data_directory.glob("cholect50/videos/*/*")),
        sorted(data_directory.glob("cp-child-b/Test/*/*")),
        sorted(data_directory.glob("medvqa-gi/images/*")),
    ]
    input_directory = work_directory / "in"
    input_directory.mkdir()
    lines_by_file = {}
    for index in range(frame_count):
        image = Image.open(rng.choice(paths_by_dataset[index % len(paths_by_dataset)])).convert("RGB")
        lines_by_file[f"{index}.jpg"] = add_name_and_date(image, rng)
        image.save(input_directory / f"{index}.jpg", quality=90)
    cleaned = open_images(input_directory, work_directory / "out")  # cleans like `prepare`, without splitting
    legible_before = []
    legible_after = []
    for index, file_name in enumerate(cleaned.table["input_name"]):
        lines = lines_by_file[file_name]
        legible_before += check_legibility(np.array(Image.open(input_directory / file_name)), lines)
        is_legible = check_legibility(cleaned.read_image(index), lines)
        legible_after += is_legible
        if any(is_legible):
            print(f"still legible in {file_name}")
    print(
        f"of {len(legible_before)} names and dates, OCR reads {sum(legible_before)} before cleaning and "
        f"{sum(legible_after)} after"
    )


def measure_text_false_positives(data_directory, _work_directory):
    """Measure what is inpainted in text-free regions of frames that the text detector was not trained on."""
    datasets = {  # name -> (paths, horizontal range without text, as fractions of the width)
        "Kvasir-SEG": (list_kvasir_test_frames(data_directory), (0.42, 0.85)),
        "CP-CHILD-B": (sorted(data_directory.glob("cp-child-b/Test/*/*")), (0, 1)),
        "CholecT50": (sorted(data_directory.glob("cholect50/videos/*/*"))[::6], (0, 1)),
    }
    for name, (paths, (left, right)) in datasets.items():
        modified_frame_count = 0
        highlight_pixel_count = 0
        inpainted_highlight_count = 0
        for path in paths:
            image = limit_image_size(np.array(Image.open(path)), 512)
            width = image.shape[1]
            region = np.s_[:, int(left * width) : int(right * width)]
            text_mask = detect_text(image)[region]
            highlight_mask = image[region].min(axis=2) > 220
            modified_frame_count += text_mask.any()
            highlight_pixel_count += highlight_mask.sum()
            inpainted_highlight_count += (text_mask & highlight_mask).sum()
        print(
            f"{name}: {modified_frame_count} of {len(paths)} frames modified, "
            f"{inpainted_highlight_count / highlight_pixel_count:.2%} of highlight pixels inpainted"
        )


def read_only_source(path):
    (source,) = read_sources(FileTree.scan(path), ReadOptions())
    return source


def add_styled_name(image, style, center, fonts, rng):
    """Write a random name near `center` (x, y as fractions). Return the JPEG-compressed image, name and stroke mask."""
    name = str(rng.choice(NAMES))
    font = ImageFont.truetype(f"{rng.choice(fonts)}.ttf", int(rng.integers(*style.font_size, endpoint=True)))
    canvas = Image.fromarray(image)
    margin = np.array([font.getlength(name) / 2 + 4, font.size + 16])
    position = tuple(np.clip(np.multiply(center, canvas.size), margin, canvas.size - margin).round())
    alpha = Image.new("L", canvas.size)
    ImageDraw.Draw(alpha).text(position, name, 255, font, anchor="mm")
    angle = rng.choice([-1, 1]) * rng.uniform(*style.angle)
    alpha = np.array(alpha.rotate(angle, Image.Resampling.BICUBIC, center=position))
    canvas.paste(str(rng.choice(style.colors)), mask=Image.fromarray(np.uint8(alpha * rng.uniform(*style.opacity))))
    _, encoded = cv2.imencode(".jpg", np.array(canvas)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 90])
    return cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB), name, alpha > alpha.max() / 3


def generate_hard_names(data_directory, count_per_style=100):
    """Yield the style's name and the result of `add_styled_name`, for fonts and frames that training did not use."""
    rng = np.random.default_rng(2)
    records = read_only_source(data_directory / "m2cai16-tool-locations").records
    records = [record for record in records if record.path.name.startswith(("v05", "v10")) and record.boxes]
    paths_by_dataset = [
        [record.path for record in records],
        sorted(data_directory.glob("cholect50/videos/*/*")),
        list_kvasir_test_frames(data_directory),
        sorted(data_directory.glob("cp-child-b/Test/*/*")),
    ]
    for style_name, style in HARD_TEXT_STYLES.items():
        for index in range(count_per_style):
            if style.is_over_instrument:
                record = records[rng.integers(len(records))]
                path = record.path
                center = np.reshape(record.boxes[0][1:], (2, 2)).mean(axis=0)
            else:
                path = rng.choice(paths_by_dataset[index % len(paths_by_dataset)])
                center = rng.uniform((0.45, 0.1), (0.75, 0.9))  # away from Kvasir-SEG's own text
            image = limit_image_size(np.array(Image.open(path).convert("RGB")), 512)
            yield style_name, *add_styled_name(image, style, center, HELD_OUT_FONTS, rng)


def measure_hard_text_removal(data_directory, _work_directory):
    """Count the hard names that remain if the recorder normally shows no text, which is the least sensitive setting."""
    rows = []
    for style_name, image, name, stroke_mask in generate_hard_names(data_directory):
        text_mask = detect_text(image, expects_text=False)
        coverage = text_mask[stroke_mask].mean()
        cleaned = inpaint_holes(image, text_mask, np.ones_like(text_mask))
        left, top, width, height = cv2.boundingRect(cv2.dilate(stroke_mask.view(np.uint8), None, iterations=12))
        is_legible = coverage < 1 and check_legibility(cleaned[top : top + height, left : left + width], [name])[0]
        rows.append({"style": style_name, "names": 1, "leaked": coverage <= MAX_LEAK_COVERAGE, "OCR": is_legible})
    print(pd.DataFrame(rows).groupby("style", sort=False).sum())


def measure_instrument_false_positives(data_directory, work_directory):
    """Count, for each laparoscopy video, the frames in which text is inpainted. None of them has overlay text."""
    for dataset_name in ("m2cai16-tool-locations", "cholect50"):
        source = read_only_source(data_directory / dataset_name)
        frames = convert_sources([source], work_directory / dataset_name, PrepareSettings(filter=False))
        videos = [re.search(r"(v|VID)\d\d", frame.record.name)[0] for frame in frames]
        had_text = pd.Series([frame.had_text for frame in frames], videos)
        print(had_text.groupby(level=0).agg(frames="size", inpainted="sum"))
        print("inpainted:", *(frame.record.name for frame in frames if frame.had_text))
