"""Compare `cascade` with diffusers' DDPM, imagen-pytorch and lightweight-gan on the same frames and CPU time.

pip install imagen-pytorch lightweight-gan
OMP_NUM_THREADS=1 python benchmarks/peers.py PREPARED OUT cascade:256:240 ddpm:64:1200:16 [--split test] [--count 64]

Each trial is NAME:PIXELS:SECONDS, followed for a peer by :CHANNELS of its finest level and by any :OPTION=NUMBER of its
`create_` function. SECONDS is the CPU time from reading the files to trained weights. Select these settings on `val`.
Like `cascade`, the peers use an EMA of their weights and bfloat16 where available, and do not model the black border:
they train on frames with the border filled in, and their samples are resized to 256 px and masked with a real frame's
field of view. Running the same command again resumes.
"""

import argparse
import json
import random
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler, UNet2DModel
from realism import format_scores
from torch.nn import functional as F

import endosynth
from endosynth.data.dataset import Dataset, DatasetInfo, write_png
from endosynth.generators.conditioning.masks import OUTSIDE_FOV
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import TrainingTensors, downscale_and_fill
from endosynth.io.atomic import write_file
from endosynth.training.device import get_device, to_uint8

OUTPUT_SIZE = 256


class Peer(NamedTuple):
    network: torch.nn.Module  # the part that is averaged and sampled from
    train_step: Callable  # (images in -1..1, step, learning rate factor) -> None
    sample: Callable  # image count -> images in -1..1
    batch_size: int


def update_weights(optimizer, loss, learning_rate, max_gradient_norm=None):
    (group,) = optimizer.param_groups
    group["lr"] = learning_rate
    loss.backward(inputs=group["params"])
    if max_gradient_norm:
        torch.nn.utils.clip_grad_norm_(group["params"], max_gradient_norm)
    optimizer.step()
    optimizer.zero_grad()


def create_diffusion_peer(network, compute_loss, sample_images, size):
    optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.99))

    def train_step(images, step, learning_rate_factor):
        with get_device().autocast():
            loss = compute_loss(images)
        update_weights(optimizer, loss, 1e-3 * learning_rate_factor, max_gradient_norm=1)

    return Peer(network, train_step, sample_images, batch_size=8 if size <= 64 else 2)


def create_ddpm(size, width):
    """A v-prediction DDPM, sampled with 20 steps of DPM-Solver++."""
    level_count = size.bit_length() - 3
    widths = [width * multiplier for multiplier in (1, 2, 4, 4, 4, 4)[:level_count]]
    levels_without_attention = len(widths) - 1
    network = UNet2DModel(
        size,
        block_out_channels=widths,
        down_block_types=("DownBlock2D",) * levels_without_attention + ("AttnDownBlock2D",),
        up_block_types=("AttnUpBlock2D",) + ("UpBlock2D",) * levels_without_attention,
        layers_per_block=1,
        norm_num_groups=8,
    )
    scheduler = DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction")

    def compute_loss(clean):
        noise = torch.randn_like(clean)
        timesteps = torch.randint(len(scheduler), (len(clean),))
        prediction = network(scheduler.add_noise(clean, noise, timesteps), timesteps).sample
        return F.mse_loss(prediction, scheduler.get_velocity(clean, noise, timesteps))

    def sample_images(count):
        solver = DPMSolverMultistepScheduler.from_config(scheduler.config)
        solver.set_timesteps(20)
        images = torch.randn(count, 3, size, size)
        for timestep in solver.timesteps:
            images = solver.step(network(images, timestep).sample, timestep, images).prev_sample
        return images

    return create_diffusion_peer(network, compute_loss, sample_images, size)


def create_imagen(size, width):
    """The laparoscopy paper's model (at width 32), without prompts. Above 64 px it is a cascade of two U-Nets."""
    # The import downloads a T5 configuration, which a model without prompts does not need.
    with patch("transformers.T5Config.from_pretrained", return_value=SimpleNamespace(d_model=768)):
        from imagen_pytorch import ElucidatedImagen, Unet

    shared_options = {"dim": width, "cond_dim": 512, "dim_mults": (1, 2, 4, 8), "layer_cross_attns": False}
    base = Unet(**shared_options, num_resnet_blocks=3, layer_attns=(False, True, True, True))
    upsampler = Unet(**shared_options, num_resnet_blocks=(2, 4, 8, 8), layer_attns=(False, False, False, True))
    sizes = (size,) if size <= 64 else (64, size)
    unets = (base, upsampler)[: len(sizes)]
    network = ElucidatedImagen(
        unets, image_sizes=sizes, condition_on_text=False, text_embed_dim=768, num_sample_steps=32
    )

    def compute_loss(clean):
        return sum(network(clean / 2 + 0.5, unet_number=stage + 1) for stage in range(len(sizes)))

    def sample_images(count):
        return network.sample(batch_size=count, use_tqdm=False) * 2 - 1

    return create_diffusion_peer(network, compute_loss, sample_images, size)


def create_lightweight_gan(size, width, *, learning_rate=2e-4, augmentation=0.3, attention=1, penalty=10, batch=8):
    """FastGAN (Liu et al., 2021), with the library's networks, losses and augmentation. Its trainer requires CUDA.

    `augmentation` is the probability of translation and cutout. `attention=0` removes the attention layers of the
    32 px discriminator, which the paper does not have and which take most of a step on a CPU. `penalty` is the weight
    of the gradient penalty.
    """
    with patch("torch.cuda.is_available", return_value=True):  # asserted on import
        from lightweight_gan import lightweight_gan as library

    latent_dim = min(256, 8 * width)
    options = {"fmap_max": 8 * width, "fmap_inverse_coef": (width * size // 2).bit_length() - 1}
    with patch.object(library, "Blur", torch.nn.Identity), patch.object(torch.nn.Module, "cuda"):  # antialias=False
        gan = library.LightweightGAN(latent_dim=latent_dim, image_size=size, disc_output_size=1, **options)
    if not attention:
        layers = [layer for layer in gan.D.to_shape_disc_out if not isinstance(layer, library.Residual)]
        gan.D.to_shape_disc_out = torch.nn.Sequential(*layers)
    get_device().move_module(gan)
    score_images = partial(gan.D_aug, prob=augmentation, types=["cutout", "translation"])

    def train_step(images, step, learning_rate_factor):
        has_penalty = penalty > 0 and step % 4 == 0
        real = (images / 2 + 0.5).requires_grad_(has_penalty)
        with get_device().autocast():
            generated = gan.G(torch.randn(len(images), latent_dim)).float()
            fake = generated.detach().requires_grad_(has_penalty)
            *real_scores, loss = score_images(real, calc_aux_loss=True)
            *fake_scores, _ = score_images(fake)
            loss = loss + sum(map(library.hinge_loss, real_scores, fake_scores))
        if has_penalty:
            total_score = sum(scores.sum() for scores in real_scores + fake_scores)
            gradients = torch.cat(torch.autograd.grad(total_score, [real, fake], create_graph=True))
            loss = loss + penalty * gradients.square().sum((1, 2, 3)).mean()
        update_weights(gan.D_opt, loss, learning_rate * learning_rate_factor)
        with get_device().autocast():
            *fake_scores, _ = score_images(generated)
        update_weights(gan.G_opt, sum(scores.mean() for scores in fake_scores), learning_rate * learning_rate_factor)

    return Peer(gan.G, train_step, lambda count: gan.G(torch.randn(count, latent_dim)) * 2 - 1, int(batch))


PEER_FACTORIES = {"ddpm": create_ddpm, "imagen": create_imagen, "lightweight-gan": create_lightweight_gan}


def train_peer(peer, images, start_time, seconds):
    """Train until `seconds` after `start_time`, and leave the EMA weights in the network."""
    parameters = list(peer.network.parameters())  # imagen-pytorch unregisters its U-Nets on the first forward pass
    ema_parameters = [parameter.detach().clone() for parameter in parameters]
    step = 0
    while (progress := (time.process_time() - start_time) / seconds) < 1:
        step += 1
        batch = images[torch.randint(len(images), (peer.batch_size,))]
        peer.train_step(batch.flip(-1) if step % 2 else batch, step, min(1, step / 50, 2 * (1 - progress)))
        for ema_parameter, parameter in zip(ema_parameters, parameters, strict=True):
            ema_parameter.lerp_(parameter.detach(), min(1, 20 / step))
    for ema_parameter, parameter in zip(ema_parameters, parameters, strict=True):
        parameter.data = ema_parameter
    peer.network.eval()
    print(f"{step} steps of {peer.batch_size} images", flush=True)


def write_peer_samples(peer, label_maps, count, directory):
    rows = []
    with torch.no_grad(), get_device().autocast():
        for indices in torch.arange(count).split(8):
            images = to_uint8(F.interpolate(peer.sample(len(indices)).float(), OUTPUT_SIZE, mode="bicubic"))
            fov_masks = label_maps[torch.randint(len(label_maps), (len(indices),)), None] != OUTSIDE_FOV
            for index, image in zip(indices.tolist(), images * fov_masks, strict=True):
                file_name = f"images/{index}.png"
                write_png(directory / file_name, image.permute(1, 2, 0).contiguous().numpy())
                rows.append({"file_name": file_name, "group": str(index)})
    Dataset.create(directory, DatasetInfo(), rows)


def run_peer(name, width, options, dataset, size, seconds, count, directory):
    """Return the CPU seconds of training and of sampling."""
    if OUTPUT_SIZE % size or get_device().is_cuda:
        raise SystemExit(f"The peers need a CPU-only machine and a size that divides {OUTPUT_SIZE}.")
    start_time = time.process_time()
    torch.manual_seed(0)
    random.seed(0)
    conditioning = ConditioningSpec(classes=(), mask_classes=(), text_conditioned=False)
    train_data = TrainingTensors.from_dataset(dataset.split("train"), OUTPUT_SIZE, conditioning)
    images = downscale_and_fill(train_data.images, train_data.label_maps, OUTPUT_SIZE // size)
    peer = PEER_FACTORIES[name](size, width, **options)
    train_peer(peer, images, start_time, seconds)
    training_end = time.process_time()
    write_peer_samples(peer, train_data.label_maps, count, directory / "images")
    return training_end - start_time, time.process_time() - training_end


def run_cascade(dataset, size, seconds, count, directory):
    """Return the CPU seconds of training and of sampling."""
    write_file(directory / "study.toml", f"[generator]\nsize = {size}\n")
    start_time = time.process_time()
    endosynth.train(dataset.root, directory / "model", budget=seconds, config=directory / "study.toml")
    training_end = time.process_time()
    endosynth.generate(directory / "model", count, directory / "images", mix="real")
    return training_end - start_time, time.process_time() - training_end


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prepared", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("trials", nargs="+")
    parser.add_argument("--split", default="test")
    parser.add_argument("--count", type=int, default=64)
    options = parser.parse_args()
    time.perf_counter = time.process_time  # the planner then measures CPU time too
    dataset = Dataset.open(options.prepared)
    for trial in options.trials:
        name, size, seconds, *peer_fields = trial.split(":")
        directory = options.out / trial.replace(":", "-")
        timing_path = directory / "seconds.json"
        if not timing_path.exists():
            shutil.rmtree(directory, ignore_errors=True)  # an interrupted trial restarts, so that its time is complete
            if name == "cascade":
                timings = run_cascade(dataset, int(size), float(seconds), options.count, directory)
            else:
                width, *assignments = peer_fields
                peer_options = {key: float(value) for key, value in (text.split("=") for text in assignments)}
                timings = run_peer(
                    name, int(width), peer_options, dataset, int(size), float(seconds), options.count, directory
                )
            write_file(timing_path, json.dumps(timings))
        training_seconds, sampling_seconds = json.loads(timing_path.read_text())
        images = Dataset.open(directory / "images")
        scores = format_scores(images, dataset.split(options.split), len(images), options.out / "features")
        seconds_per_image = sampling_seconds / len(images)
        print(
            f"{trial}: trained in {training_seconds:.0f} s, {seconds_per_image:.3g} s per image; {scores}", flush=True
        )


if __name__ == "__main__":
    main()
