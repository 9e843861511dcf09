"""Training samples for `prepare_text_training.py`: random words rendered onto crops of text-free frames."""

import string
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

CROP_SIZE = 128
# Gray levels between a stroke and the mean background. Fainter text is illegible, so its label would be noise.
MIN_TEXT_CONTRAST = 26
MIN_SMALL_TEXT_CONTRAST = 42
SMALL_TEXT_HEIGHT = 12  # pixels, including the padding
MIN_PRINT_ANGLE = 5  # degrees; rendered print that is closer to horizontal is indistinguishable from overlay text
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
TEXT_COLORS = [
    (255, 255, 0),
    (0, 255, 0),
    (0, 255, 255),
    (0, 0, 0),
    (0, 0, 0),
    (60, 90, 255),
    (255, 160, 0),
    (255, 0, 0),
]


class Word(NamedTuple):
    """Float32 (height, width) arrays in [0, 1]."""

    alpha: np.ndarray
    box_mask: np.ndarray


def sample_item(items, rng):
    return items[rng.integers(len(items))]


def sample_text(rng):
    """Return a random date, time, ID, name or recorder label."""

    def sample_string(alphabet, max_length):
        return "".join(alphabet[index] for index in rng.integers(len(alphabet), size=rng.integers(2, max_length + 1)))

    first, second, third = rng.integers(0, 60, 3)
    uppercase = string.ascii_uppercase
    lowercase = string.ascii_lowercase + 2 * "aeinor"
    candidates = [
        f"{first:02}/{second:02}/20{third:02}",
        f"{first:02}:{second:02}:{third:02}",
        f"<{first:02}:{second:02}:{third:02}>",
        f"19{first:02}{sample_item('-.', rng)}{second:02}-{third:02}",
        f"{first % 10}{sample_item('/:', rng)}{second % 10}",
        sample_string(string.digits, 9),
        sample_string(uppercase, 9),
        sample_string(uppercase, 8) + " " + sample_string(uppercase, 7),
        sample_string(uppercase, 3) + ":" + sample_string(uppercase + string.digits, 2)[: first % 3],
        sample_string(lowercase, 9).title() + sample_item(["", ":", ","], rng),
        sample_string(lowercase, 9).title() + " " + sample_string(lowercase, 7).title(),
        ".".join(sample_string(uppercase, 3)) + ".:",
        "■■■/■■■" + sample_item(["", f"({first}/{second})"], rng),
    ]
    return sample_item(candidates, rng)


def render_words(font_paths, rng, count):
    """Return horizontal words that are 4 to 44 px tall, some stretched and some without antialiasing."""
    fonts_by_size = {
        size: [ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC) for path in font_paths]
        for size in (11, 14, 18, 40)
    }
    words = []
    for _ in range(count):
        text = sample_text(rng)
        font_size = sample_item([11, 14, 18, 40, 40], rng)
        image = Image.new("L", (font_size * 16, font_size * 2))
        canvas = ImageDraw.Draw(image)
        canvas.fontmode = "1" if font_size < 18 and rng.random() < 0.6 else "L"
        canvas.text((4, 4), text, 255, sample_item(fonts_by_size[font_size], rng))
        alpha = np.array(image.crop(image.getbbox()))
        max_height = 16 if font_size < 40 else 44
        height = np.exp(rng.uniform(np.log(4.5), np.log(max_height)))
        if "■" in text:
            height *= 0.7
        width = alpha.shape[1] * height / alpha.shape[0] * rng.uniform(0.6, 1.25)
        alpha = cv2.resize(alpha, (max(4, round(width)), round(height)), interpolation=cv2.INTER_AREA)
        alpha = np.pad(alpha / np.float32(max(alpha.max(), 1)), 2)
        words.append(Word(alpha, np.ones_like(alpha)))
    return words


def rotate_word(word, angle):
    """Rotate `word` counterclockwise by `angle` degrees, enlarging its arrays to fit."""
    height, width = word.alpha.shape
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), angle, 1)
    size = np.ceil(np.abs(matrix[:, :2]) @ (width, height)).astype(int)
    matrix[:, 2] += (size - (width, height)) / 2
    return Word(*(cv2.warpAffine(array, matrix, size) for array in word))


def get_overlap(word, top, left):
    """Return the region of a crop that `word` covers at (`top`, `left`), and the part of `word` inside the crop."""
    window = np.s_[max(0, -top) : max(0, CROP_SIZE - top), max(0, -left) : max(0, CROP_SIZE - left)]
    part = Word(word.alpha[window], word.box_mask[window])
    height, width = part.alpha.shape
    return np.s_[max(0, top) : max(0, top) + height, max(0, left) : max(0, left) + width], part


def blend_color(pixels, color, alpha):
    pixels += (np.float32(color) - pixels) * alpha[..., None]


def sample_crop(frame, rng):
    """Return a random crop of `frame`, preferring regions with specular highlights."""
    candidates = []
    for _ in range(sample_item([1, 3], rng)):
        top = rng.integers(frame.shape[0] - CROP_SIZE + 1)
        left = rng.integers(frame.shape[1] - CROP_SIZE + 1)
        candidates.append(frame[top : top + CROP_SIZE, left : left + CROP_SIZE])
    return max(candidates, key=lambda candidate: np.count_nonzero(candidate[::2, ::2, 2] > 215))


def augment_background(crop, rng):
    """Return a float32 copy of `crop` with random flips, colors, sharpness and border."""
    if rng.random() < 0.25:  # most hard negatives keep the orientation in which they resemble text
        crop = cv2.flip(crop, int(rng.integers(-1, 2)))
    gains = rng.uniform(0.7, 1.3) * rng.uniform(0.9, 1.1, 3)
    image = cv2.transform(crop, np.diag(gains))
    filter_name = sample_item(["blur", "sharpen", "sharpen", *10 * ["none"]], rng)
    if filter_name == "blur":
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.8, 3))
    elif filter_name == "sharpen":
        amount = rng.uniform(0.3, 1.2)
        image = cv2.addWeighted(image, 1 + amount, cv2.blur(image, (3, 3)), -amount, 0)
    if rng.random() < 0.2:  # a dark triangle simulates the recorder's border
        vertices = rng.integers(-CROP_SIZE, 2 * CROP_SIZE, (3, 2), np.int32)
        cv2.fillPoly(image, [vertices], (float(rng.integers(20)),) * 3)
    return image.astype(np.float32)


def distort_background(image, rng):
    """Add sensor noise, the colors of dyes and fluorescence, or a colored panel. None of these indicates text."""
    distortion = sample_item(["noise", "noise", "tint", "panel"], rng)
    if distortion == "noise":
        noise_size = sample_item([CROP_SIZE, CROP_SIZE, 96, 64], rng)
        noise = rng.standard_normal((noise_size, noise_size, 3), np.float32)
        image += cv2.resize(noise, (CROP_SIZE, CROP_SIZE)) * rng.uniform(2, 12)
    elif distortion == "tint":
        image[:] = image[..., rng.permutation(3)] * rng.permutation([1, rng.uniform(0.1, 1), rng.uniform(0, 0.6)])
    else:
        color = np.array([rng.uniform(0, 40), rng.uniform(130, 230), rng.uniform(60, 200)])
        top, left = rng.integers(-CROP_SIZE // 2, CROP_SIZE // 2, 2).clip(0)
        image[top:, left:] = color if rng.random() < 0.6 else rng.permutation(color)
    image.clip(0, 255, out=image)


def draw_shaft(image, center, radius, angle, rng):
    """Draw a gray cylinder through `center` (x, y), at `angle` degrees counterclockwise from horizontal."""
    y, x = np.ogrid[:CROP_SIZE, :CROP_SIZE]
    radians = np.radians(angle)
    offset = np.float32((y - center[1]) * np.cos(radians) + (x - center[0]) * np.sin(radians))
    shading = 1 - max(0, rng.uniform(-0.3, 0.6)) * (offset / radius - rng.uniform(-0.4, 0.4)) ** 2 / 2
    color = shading[..., None] * np.float32(rng.uniform(35, 160) * rng.uniform(0.95, 1.05, 3))
    blend_color(image, color, np.clip((radius - np.abs(offset)) / rng.uniform(1, 3), 0, 1))


def add_shaft(image, target, words, rng):
    """Draw a shaft with either tilted print along it, which is not overlay, or horizontal overlay text over it."""
    word = max((sample_item(words, rng) for _ in range(3)), key=lambda word: word.alpha.size)
    center = rng.integers(32, CROP_SIZE - 32, 2)
    angle = sample_item([-1, 1], rng) * (MIN_PRINT_ANGLE + min(rng.exponential(9), 50))
    radius = max(9, len(word.alpha) * rng.uniform(0.6, 1.7))
    is_print = rng.random() < 0.6
    is_horizontal = not is_print and rng.random() < 0.6
    draw_shaft(image, center, radius, 0 if is_horizontal else angle, rng)
    if is_print:
        word = rotate_word(word, angle)
    height, width = word.alpha.shape
    region, part = get_overlap(word, center[1] - height // 2, center[0] - width // 2)
    blend_color(image[region], rng.uniform(200, 255), part.alpha * rng.uniform(0.7, 1))
    if not is_print:
        target[region] = 1


def add_tilted_word(image, target, words, rng):
    """Blend a word that resembles the print of `add_shaft` into `image`. Without a shaft, it is overlay text."""
    if rng.random() < 0.4:  # tissue can be as smooth as a shaft
        image[:] = cv2.GaussianBlur(image, (0, 0), rng.uniform(2, 5))
    word = max((sample_item(words, rng) for _ in range(3)), key=lambda word: word.alpha.size)
    word = rotate_word(word, sample_item([-1, 1], rng) * rng.uniform(3, 16))
    height, width = word.alpha.shape
    x, y = rng.integers(32, CROP_SIZE - 32, 2)
    region, part = get_overlap(word, y - height // 2, x - width // 2)
    blend_color(image[region], rng.uniform(200, 255), part.alpha * rng.uniform(0.7, 1))
    target[region] = part.box_mask


def add_overlay_text(image, target, words, rng):
    """Blend up to five lines of text into `image`, and mark their bounding boxes in `target`."""
    color = np.array(sample_item(TEXT_COLORS, rng)) if rng.random() < 0.3 else np.full(3, rng.uniform(170, 280))
    color = color.clip(0, 255)
    is_translucent = rng.random() < 0.4
    opacity = rng.uniform(0.2, 0.7) if is_translucent else rng.uniform(0.7, 1)
    has_backdrop = not is_translucent and color.any() and rng.random() < 0.5
    has_box = rng.random() < 0.13
    angle = rng.normal(0, 6) if rng.random() < 0.3 else 0
    top, left = rng.integers(-6, 70, 2)
    for _ in range(rng.integers(1, 6)):
        word = sample_item(words, rng)
        min_contrast = MIN_SMALL_TEXT_CONTRAST if len(word.alpha) < SMALL_TEXT_HEIGHT else MIN_TEXT_CONTRAST
        if angle:
            word = rotate_word(word, angle)
        if rng.random() < 0.5:
            left = rng.integers(-word.alpha.shape[1] // 3, 90)
        region, part = get_overlap(word, top, left)
        top += len(word.alpha) + sample_item([0, 1, 4, 15, 30], rng)
        if not part.alpha.size:
            continue
        pixels = image[region]
        if has_backdrop:
            shadow = part.box_mask if has_box else cv2.dilate(part.alpha, None) * rng.uniform(0.1, 0.9)
            blend_color(pixels, 0, shadow)
        max_contrast = np.abs(color - cv2.mean(pixels)[:3]) @ LUMA_WEIGHTS
        if max_contrast < min_contrast and not has_backdrop:
            continue
        min_opacity = min_contrast / max(max_contrast, min_contrast)
        blend_color(pixels, color, part.alpha * float(max(opacity, min_opacity)))
        np.maximum(target[region], part.box_mask, out=target[region])


def add_text_fragments(image, target, words, rng):
    """Blend the last few letters of small words into `image`, as when the crop to the view truncates a caption.

    Some have the color fringes and doubled rows of analog, interlaced video.
    """
    color = rng.uniform(200, 255)
    fringe_strength = max(0, rng.uniform(-0.15, 0.25))
    is_interlaced = rng.random() < 0.3
    top = rng.integers(50)
    for _ in range(rng.integers(2, 6)):
        word = sample_item(words, rng)
        height = len(word.alpha)
        if not 9 <= height <= 24:
            continue
        width = int(height * rng.uniform(0.9, 2.5))
        alpha = word.alpha[:, -width:] ** rng.uniform(0.8, 1.6)
        if is_interlaced and height >= SMALL_TEXT_HEIGHT:
            alpha = alpha[np.arange(height) // 2 * 2]
        left = 0 if rng.random() < 0.55 else rng.integers(100)
        region, part = get_overlap(Word(alpha, word.box_mask[:, -width:]), top, left)
        top += height + sample_item([0, 1, 4, 15, 30], rng)
        pixels = image[region]
        if part.alpha.size and color - LUMA_WEIGHTS @ cv2.mean(pixels)[:3] > MIN_SMALL_TEXT_CONTRAST:
            column_colors = color * (1 - np.abs(rng.normal(0, fringe_strength, pixels.shape[1:]))).clip(0.4)
            blend_color(pixels, column_colors, part.alpha * rng.uniform(0.8, 1))
            target[region] = 1


def degrade_image(image, rng):
    """Convert to uint8, with random blur, grayscale conversion and JPEG compression."""
    if rng.random() < 0.3:
        image = cv2.GaussianBlur(image, (3, 3), rng.uniform(0.3, 0.7))
    image = cv2.convertScaleAbs(image)
    if rng.random() < 0.04:
        image = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    if rng.random() < 0.6:
        _, encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(55, 96))])
        image = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
    return image


def create_sample(frame, words, rng, *, fragment_fraction, distorted_fraction, tilted_fraction):
    """Return a uint8 (`CROP_SIZE`, `CROP_SIZE`, 3) image from `frame`, and the float32 mask of its overlay text."""
    image = augment_background(sample_crop(frame, rng), rng)
    if distorted_fraction and rng.random() < distorted_fraction:
        distort_background(image, rng)
    target = np.zeros((CROP_SIZE, CROP_SIZE), np.float32)
    content = rng.random()
    if content < 0.1:
        add_shaft(image, target, words, rng)
    elif content < 0.1 + fragment_fraction:
        add_text_fragments(image, target, words, rng)
    elif content < 0.1 + fragment_fraction + tilted_fraction:
        add_tilted_word(image, target, words, rng)
    elif content < 0.75:
        add_overlay_text(image, target, words, rng)
    return degrade_image(image, rng), target
