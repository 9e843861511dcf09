"""Loading pretrained networks by name. A model that cannot be loaded is an error; there is no fallback model."""

__lazy_modules__ = [
    "endosynth.io.tensors",
    "endosynth.training.device",
    "huggingface_hub",
    "timm",
    "torch",
    "transformers",
]

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from threading import Event, Thread
from typing import Any

import huggingface_hub
import timm
import torch
import transformers
from huggingface_hub import constants

from endosynth.errors import InputError
from endosynth.io.tensors import Tensors, load_tensors
from endosynth.training.device import get_device

# timm models that generators use during training. The audit does not accept them as evaluators.
RESNET18 = "resnet18.a1_in1k"
DISCRIMINATOR_CNN = "efficientnet_b0.ra_in1k"
DISCRIMINATOR_VIT = "vit_small_patch16_224.dino"  # the original DINO (Caron et al., 2021), not DINOv2
DISCRIMINATOR_FEATURE_NETWORKS = (DISCRIMINATOR_CNN, DISCRIMINATOR_VIT)
DEFAULT_CLIP_MODEL = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"

# The commits of the default models, so that an update on the Hub cannot change scores. Others load their main branch.
PINNED_REVISIONS = {
    "facebook/sam-vit-base": "70c1a07f894ebb5b307fd9eaaee97b9dfc16068f",
    "google-t5/t5-small": "df1b051c49625cf57a3d0d8d3863ed4d13564fe4",
    DEFAULT_CLIP_MODEL: "1a25a446712ba5ee05982a381eed697ef9b435cf",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    f"timm/{DISCRIMINATOR_CNN}": "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
    f"timm/{DISCRIMINATOR_VIT}": "10e440b8a34dfd657a90f2fcaa988c6b6a2f0da4",
    f"timm/{RESNET18}": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}

HUB_TIMEOUT_SECONDS = 3  # for models that are already cached
_MIN_VOCABULARY_SIZE = 10  # a tokenizer with fewer non-special tokens is treated as missing its vocabulary


@contextmanager
def guard_model_loading(name: str) -> Iterator[None]:
    """Wrap the loading of `name`, a Hub repository or a local directory, converting any failure to `InputError`.

    Without a network, the Hub client waits for a timeout on every file. The Hub is therefore pinged once, and the
    client is switched to offline mode for the block if there is no response.
    """
    is_local = Path(name).exists()
    was_offline = constants.HF_HUB_OFFLINE
    cache_directory = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    timeout_seconds = HUB_TIMEOUT_SECONDS if cache_directory.exists() else constants.HF_HUB_ETAG_TIMEOUT
    is_offline = is_local or was_offline or not _is_hub_reachable(timeout_seconds)
    constants.HF_HUB_OFFLINE = is_offline
    try:
        yield
    except Exception as error:
        _is_hub_reachable.cache_clear()
        if is_local:
            remedy = "Restore its files."
        elif is_offline:
            cause = "HF_HUB_OFFLINE is set" if was_offline else f"{constants.ENDPOINT} is not reachable"
            remedy = (
                f"{cause}. Run `endosynth download` on a machine with network access, with any --generator, --model, "
                f"--encoder or --config that you use, and copy its cache to {constants.HF_HUB_CACHE}."
            )
        else:
            remedy = f"Check its name. If its files are damaged, delete {cache_directory} and run `endosynth download`."
        raise InputError(f"The pretrained model {name} cannot be loaded: {error}\n{remedy}") from error
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def get_revision(name: str) -> str:
    """Return the Hub revision at which to load the repository `name`."""
    return PINNED_REVISIONS.get(name, "main")


def get_timm_revision_options(name: str) -> dict[str, Any]:
    """Return the keyword arguments of `timm.create_model` that select the pinned revision of `name`, if it has one."""
    config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    if config is None or config.hf_hub_id not in PINNED_REVISIONS:
        return {}
    return {"pretrained_cfg_overlay": {"hf_hub_id": f"{config.hf_hub_id}@{get_revision(config.hf_hub_id)}"}}


def load_hub_tensors(repository: str) -> "Tensors":
    """Return the tensors of a repository's `model.safetensors`, without importing the library of the model."""
    with guard_model_loading(repository):
        path = huggingface_hub.hf_hub_download(repository, "model.safetensors", revision=get_revision(repository))
        return load_tensors(Path(path), migrate=False)


def load_timm_model(name: str, pretrained: bool = True, **timm_kwargs: Any) -> Any:
    """Return `timm.create_model(name, pretrained, **timm_kwargs)`, with readable loading errors."""
    with guard_model_loading(f"timm/{name}") if pretrained else nullcontext():
        return timm.create_model(name, pretrained=pretrained, **get_timm_revision_options(name), **timm_kwargs)


def load_frozen_timm_model(name: str, **timm_kwargs: Any) -> Any:
    """Return a frozen pretrained timm model on the device, in evaluation mode.

    The global RNG state is preserved, so that loading does not change seeded layers that are created afterwards.
    """
    with torch.random.fork_rng(devices=[]):
        model = load_timm_model(name, **timm_kwargs)
    return get_device().move_module(model.eval().requires_grad_(False))


def load_transformers_model(name: str) -> Any:
    """Return a frozen `transformers.AutoModel` on the CPU, in evaluation mode."""
    transformers.logging.disable_progress_bar()
    with guard_model_loading(name):
        model = transformers.AutoModel.from_pretrained(name, revision=get_revision(name), use_safetensors=True)
    return model.eval().requires_grad_(False)


def load_frozen_model_and_processor(
    name: str, model_type: str, model_class: Any, processor_class: Any
) -> tuple[Any, Any]:
    """Return a frozen float32 transformers model on the device, and its tokenizer or processor.

    A checkpoint of another `model_type` is rejected, because transformers would initialize missing weights randomly.
    """
    transformers.logging.disable_progress_bar()
    with guard_model_loading(name), torch.random.fork_rng(devices=[]):
        actual_type = transformers.AutoConfig.from_pretrained(name, revision=get_revision(name)).model_type
        if actual_type != model_type:
            raise ValueError(f"it is a {actual_type} model, not a {model_type} model.")
        model = model_class.from_pretrained(
            name, revision=get_revision(name), use_safetensors=True, dtype=torch.float32
        )
    model = model.eval().requires_grad_(False).to(get_device().torch_device)
    return model, load_processor(name, processor_class)


def load_processor(name: str, processor_class: Any) -> Any:
    """Return a tokenizer or processor. A missing vocabulary, which transformers treats as empty, is an error."""
    with guard_model_loading(name):
        processor = processor_class.from_pretrained(name, revision=get_revision(name))
        tokenizer = getattr(processor, "tokenizer", processor)
        if len(tokenizer) - len(tokenizer.all_special_tokens) < _MIN_VOCABULARY_SIZE:
            raise ValueError("its tokenizer vocabulary is missing.")
        return processor


@cache
def _is_hub_reachable(timeout_seconds: float) -> bool:
    """Ping the Hub in a separate thread, because the HTTP timeout does not cover DNS resolution."""
    get_session = huggingface_hub.get_session  # imported here, so that the import does not count toward the timeout
    has_responded = Event()

    def ping_hub() -> None:
        with suppress(Exception):
            get_session().head(constants.ENDPOINT, timeout=timeout_seconds, follow_redirects=False)
            has_responded.set()

    thread = Thread(target=ping_hub, daemon=True)
    thread.start()
    thread.join(timeout_seconds)
    return has_responded.is_set()
