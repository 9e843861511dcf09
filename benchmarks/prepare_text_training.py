"""Train the text detection network on random words rendered onto text-free regions of public frames.

    python benchmarks/prepare_text_training.py DATA

Training uses the DejaVu and Liberation fonts. FreeFont, CholecT50, MEDVQA, m2cai16's videos v05 and v10, and the
official test splits are held out. The bundled weights were trained on a CPU with one thread.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from prepare_text_samples import CROP_SIZE, create_sample, render_words, sample_item
from torch.nn import functional as F

from endosynth.imaging.text_detection.network import (
    OUTPUT_STRIDE,
    WEIGHTS_PATH,
    TextDetectionNetwork,
    create_network_input,
)
from endosynth.io.tensors import load_tensors, save_tensors
from endosynth.training.device import get_device
from endosynth.training.loop import TrainingTask, fit
from endosynth.training.rng import seed_global_rng

BATCH_SIZE = 16
WORD_COUNT = 12_000
HARD_NEGATIVE_SIZE = CROP_SIZE + 16
MINING_INTERVAL = 1300  # steps
MINING_FRAME_COUNT = 900
MINED_CROP_COUNT = 250  # per round
HARD_CELL_COUNT = 8  # per sample
HARD_CELL_WEIGHT = 0.1


class Stage(NamedTuple):
    step_count: int
    muon_learning_rate: float
    adam_learning_rate: float
    initial_mining_rounds: int = 0
    fragment_fraction: float = 0  # of the samples
    distorted_fraction: float = 0
    tilted_fraction: float = 0


STAGES = [
    Stage(13_000, 0.012, 5e-3),
    Stage(2600, 0.003, 1.2e-3, initial_mining_rounds=3, fragment_fraction=0.22),
    Stage(
        700, 0.0012, 5e-4, initial_mining_rounds=1, fragment_fraction=0.18, distorted_fraction=0.3, tilted_fraction=0.12
    ),
]


class Muon(torch.optim.Optimizer):
    """Orthogonalized momentum (Jordan et al., 2024) for convolution kernels, which `torch.optim.Muon` rejects."""

    def __init__(self, parameters, learning_rate, weight_decay):
        super().__init__(parameters, {"lr": learning_rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for kernel in group["params"]:
            momentum = self.state[kernel].setdefault("momentum", torch.zeros_like(kernel))
            momentum.lerp_(kernel.grad, 0.05)
            update = kernel.grad.lerp(momentum, 0.95).flatten(1)
            update /= update.norm() + 1e-12
            for _ in range(5):  # Newton-Schulz iteration
                gram = update @ update.T
                update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
            kernel.mul_(1 - group["lr"] * group["weight_decay"])
            kernel.sub_(update.view(kernel.shape), alpha=group["lr"])


def load_frames(data_directory, rng):
    """Return frames, or parts of frames, that contain no overlay text."""

    def sample_frames(paths, count=None):
        return [cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in rng.permutation(sorted(paths))[:count]]

    names = (data_directory / "kvasir-seg/Data-split/train.txt").read_text().split()
    frames = []
    for frame in sample_frames([data_directory / f"kvasir-seg/images/{name}.jpg" for name in names]):
        height, width = frame.shape[:2]
        if width < 800:  # these recorders put text on the left and an icon at the right edge
            frames.append(frame[height // 12 :, int(width * 0.42) : int(width * 0.93)].copy())
    frames += sample_frames(data_directory.glob("cvc-clinicdb/Original/*"), 120)
    frames += sample_frames(data_directory.glob("glenda/frames/*"))
    frames += sample_frames(data_directory.glob("cp-child-b/Train/*/*"), 250)
    frames += sample_frames(data_directory.glob("m2cai16-tool-locations/JPEGImages/v0[136]_*"))
    return frames


def rescale_randomly(frame, rng):
    scale = max(rng.uniform(0.4, 1.05), (HARD_NEGATIVE_SIZE + 1) / min(frame.shape[:2]))
    return cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def rotate_randomly(frame, rng):
    height, width = frame.shape[:2]
    angle = rng.uniform(-180, 180) if rng.random() < 0.5 else rng.normal(0, 15)
    return cv2.warpAffine(frame, cv2.getRotationMatrix2D((width / 2, height / 2), angle, 1), (width, height))


@torch.no_grad()
def mine_hard_negatives(network, frames, rng):
    """Return crops around the strongest false positives, such as highlights, serrated jaws and print on shafts.

    The frames are rotated at random, because these resemble text most when they are horizontal.
    """
    scored_crops = []
    for index in rng.permutation(len(frames))[:MINING_FRAME_COUNT]:
        frame = rotate_randomly(frames[index], rng) if rng.random() < 0.65 else frames[index]
        image = rescale_randomly(frame, rng)
        logits = network(get_device().move_tensor(create_network_input(image)))
        scores = F.avg_pool2d(logits, 3, stride=1, padding=1, count_include_pad=False)[0, 0]
        peak = np.multiply(divmod(int(scores.argmax()), scores.shape[1]), OUTPUT_STRIDE)
        top, left = np.clip(peak - HARD_NEGATIVE_SIZE // 2, 0, np.subtract(image.shape[:2], HARD_NEGATIVE_SIZE))
        crop = image[top : top + HARD_NEGATIVE_SIZE, left : left + HARD_NEGATIVE_SIZE].copy()
        scored_crops.append((float(scores.max()), crop))
    scored_crops.sort(key=lambda scored_crop: scored_crop[0], reverse=True)
    return [crop for _, crop in scored_crops[:MINED_CROP_COUNT]]


def compute_loss(logits, targets):
    """Return the cross-entropy, plus a penalty on the highest logits away from text in each sample."""
    is_near_text = F.max_pool2d(targets, 5, stride=1, padding=2) > 0
    hard_logits = logits.masked_fill(is_near_text, -20).flatten(1).topk(HARD_CELL_COUNT).values
    return F.binary_cross_entropy_with_logits(logits, targets) + HARD_CELL_WEIGHT * F.softplus(hard_logits).mean()


def create_optimizers(network, stage):
    kernels = [parameter for parameter in network.parameters() if parameter.ndim == 4 and parameter.shape[-1] > 1]
    others = [parameter for parameter in network.parameters() if parameter.ndim < 4 or parameter.shape[-1] == 1]
    return [
        Muon(kernels, stage.muon_learning_rate, weight_decay=0.03),
        torch.optim.AdamW(others, stage.adam_learning_rate, fused=True),
    ]


def train_network(network, frames, words, stage, rng):
    backgrounds = [rescale_randomly(frame, rng) for frame in frames]
    hard_negatives = []
    for _ in range(stage.initial_mining_rounds):
        hard_negatives.extend(mine_hard_negatives(network.eval(), frames, rng))

    def update_hard_negatives(progress):
        step = round(progress * stage.step_count)
        if step % MINING_INTERVAL == 0 and step < stage.step_count:
            hard_negatives.extend(mine_hard_negatives(network.eval(), frames, rng))
            network.train()

    create_stage_sample = partial(
        create_sample,
        fragment_fraction=stage.fragment_fraction,
        distorted_fraction=stage.distorted_fraction,
        tilted_fraction=stage.tilted_fraction,
    )

    def sample_background():
        if hard_negatives and rng.random() < 0.5:
            return sample_item(hard_negatives, rng)
        return np.rot90(sample_item(backgrounds, rng), rng.integers(4))

    def compute_losses(_torch_rng):
        samples = [create_stage_sample(sample_background(), words, rng) for _ in range(BATCH_SIZE)]
        images, masks = zip(*samples, strict=True)
        inputs = torch.cat([create_network_input(image) for image in images])
        targets = F.avg_pool2d(torch.from_numpy(np.stack(masks))[:, None], OUTPUT_STRIDE)
        logits = network(get_device().move_tensor(inputs).contiguous(memory_format=torch.channels_last))
        yield "text", compute_loss(logits.float(), get_device().move_tensor(targets))

    optimizers = {"text": create_optimizers(network, stage)}
    task = TrainingTask(network, optimizers, compute_losses, before_step=update_hard_negatives)
    history = fit(task, stage.step_count, seed=0)
    print("loss", [round(value, 4) for _, value in history.losses["text"][4::5]])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--fonts", type=Path, default=Path("/usr/share/fonts/truetype"))
    parser.add_argument("--start", type=Path, help="the weights at the beginning of --first-stage")
    parser.add_argument("--first-stage", type=int, default=0, choices=range(len(STAGES)))
    parser.add_argument("--out", type=Path, default=WEIGHTS_PATH)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    font_paths = sorted([*arguments.fonts.glob("dejavu/DejaVuS*.ttf"), *arguments.fonts.glob("liberation*/*.ttf")])
    frames = load_frames(arguments.data, rng)
    words = render_words(font_paths, rng, WORD_COUNT)
    with seed_global_rng("text"):
        network = TextDetectionNetwork()
    torch.nn.init.constant_(network.head[1].bias, -2.0)
    network = get_device().move_module(network).to(memory_format=torch.channels_last)
    if arguments.start:
        network.load_state_dict(load_tensors(arguments.start))
    for index in range(arguments.first_stage, len(STAGES)):
        stage_rng = np.random.default_rng(index) if index else rng  # a later stage can then be rerun alone
        train_network(network, frames, words, STAGES[index], stage_rng)
    save_tensors(arguments.out, network.state_dict())


if __name__ == "__main__":
    main()
