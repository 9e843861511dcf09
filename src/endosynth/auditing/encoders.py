"""The feature extractors that realism is measured with, their registry, and the check of their independence."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from endosynth.data.provenance import Provenance
from endosynth.errors import InputError
from endosynth.generators.cascade.settings import FEATURE_NETWORKS
from endosynth.imaging.resize import letterbox_image
from endosynth.io.atomic import hash_bytes
from endosynth.pretrained import inception
from endosynth.pretrained.dinov2 import DINOV2_WEIGHTS, extract_dinov2_class_token, extract_dinov2_tokens
from endosynth.pretrained.dinov2_int8 import extract_int8_tokens
from endosynth.pretrained.hub import DEFAULT_CLIP_MODEL, RESNET18, load_frozen_timm_model
from endosynth.pretrained.image_text import ClipModel
from endosynth.pretrained.int8_linear import is_int8_preferred
from endosynth.pretrained.normalization import normalize_images
from endosynth.training.device import get_device

DINOV2_INPUT_SIZE = 224

_LETTERBOX_SIZE = 256
_DINOV2_PIXELS_PER_CPU_BATCH = 4 * DINOV2_INPUT_SIZE**2
_CLIP_INPUT_SIZE = 224
_TIMM_PREFIX = "timm/"
_LOCAL_TIMM_PREFIX = "timm/local-dir:"
_GENERIC_FRECHET_NAME = "Fréchet distance"


@dataclass(frozen=True)
class Encoder:
    """A feature extractor, with the description that a report needs to make its scores interpretable.

    `name`, `weights` and `feature_description` appear in the shareable report, so they must not contain paths. They
    are also the key of the feature cache, so one of them must change whenever the features do.

    Attributes:
        name: The name of the network.
        weights: An identifier of the weights.
        feature_description: Which layer is used, and how images are resized.
        preprocess: Maps a uint8 image (height, width, 3) to a float tensor (3, size, size).
        network: Maps a batch of preprocessed images, on the compute device, to features (n, width).
        frechet_name: What papers call the Fréchet distance on these features, such as "FID".
        classifier: Maps features on the CPU to class logits. It enables the Inception Score.
        encode_texts: Maps prompts to vectors in the space of the features. It enables prompt alignment.
        cpu_batch_size: The batch size on a CPU, small enough for the activations to fit in its cache.
        variant: Separates the cache entries of encoders that have the same description but different outputs.
    """

    name: str
    weights: str
    feature_description: str
    preprocess: Callable[[np.ndarray], torch.Tensor]
    network: Callable[[torch.Tensor], torch.Tensor]
    frechet_name: str = _GENERIC_FRECHET_NAME
    classifier: Callable[[torch.Tensor], torch.Tensor] | None = None
    encode_texts: Callable[[list[str]], torch.Tensor] | None = None
    cpu_batch_size: int = 4
    variant: str = ""


type EncoderFactory = Callable[[str], Encoder]

_FACTORIES: dict[str, EncoderFactory] = {}


def register_encoder(name: str, factory: EncoderFactory) -> None:
    """Make an encoder available to `audit(..., encoders=[name])`.

    Args:
        name: The encoder's name. It must be new, and contain neither "=" nor "/".
        factory: Returns the `Encoder`. Its argument is WEIGHTS if the user gives "name=WEIGHTS", and "" otherwise.
    """
    if not name or "=" in name or "/" in name:
        raise InputError(f"The encoder name {name!r} is invalid. Use a non-empty name without '=' or '/'.")
    if name in _FACTORIES:
        raise InputError(f"An encoder named {name!r} is already registered. Use another name.")
    _FACTORIES[name] = factory


def create_encoder(spec: str) -> Encoder:
    """Create the encoder for a value of `--encoder`: "NAME", "NAME=WEIGHTS", "timm/MODEL" or "timm/local-dir:PATH"."""
    name, _, weights = spec.partition("=")
    if name in _FACTORIES:
        return _FACTORIES[name](weights)
    is_hub_model = name.startswith(_TIMM_PREFIX) and not weights
    if is_hub_model or _parse_local_directory(spec) is not None:
        return _create_timm_encoder(spec)
    raise InputError(f"There is no encoder {spec!r}. Set --encoder to one of {', '.join(_FACTORIES)} or timm/MODEL.")


def create_dinov2_encoder(size: int = DINOV2_INPUT_SIZE, *, patches: bool = False, allow_int8: bool = False) -> Encoder:
    """Create the default encoder. Its output is (n, tokens, 384), with the class token first.

    The other tokens are all patch tokens in float16 if `patches` is true, and otherwise their mean alone. With
    `allow_int8`, a CPU that has no bfloat16 uses 8-bit matrix products.
    """
    is_int8 = allow_int8 and is_int8_preferred()
    extract_all_tokens = extract_int8_tokens if is_int8 else extract_dinov2_tokens

    def extract_tokens(images: torch.Tensor) -> torch.Tensor:
        tokens = extract_all_tokens(images / 255)
        if patches:
            return tokens.half()
        return torch.stack([tokens[:, 0], tokens[:, 1:].mean(1)], 1)

    description = f"class token; frames letterboxed, then resized to {size} px (bicubic, antialiased)"
    return Encoder(
        name="DINOv2-small",
        weights=DINOV2_WEIGHTS,
        feature_description=f"{description}; int8" if is_int8 else description,
        preprocess=lambda image: _resize_bicubic(letterbox_image(image, _LETTERBOX_SIZE), size),
        network=extract_tokens,
        cpu_batch_size=max(4, _DINOV2_PIXELS_PER_CPU_BATCH // size**2),
        variant="patch tokens" if patches else "mean patch token",
    )


def create_class_token_encoder(size: int = DINOV2_INPUT_SIZE, *, allow_int8: bool = False) -> Encoder:
    """Create a faster variant of the default encoder, whose output is the class token alone, (n, 1, 384)."""
    is_int8 = allow_int8 and is_int8_preferred()
    extract_token = partial(extract_int8_tokens, class_token_only=True) if is_int8 else extract_dinov2_class_token
    encoder = create_dinov2_encoder(size, allow_int8=allow_int8)
    return replace(encoder, network=lambda images: extract_token(images / 255), variant="class token")


def redact_encoder_spec(spec: str) -> str:
    """Remove any path from a value of `--encoder`, so that a shareable report can display it."""
    if _parse_local_directory(spec) is not None:
        return f"{_LOCAL_TIMM_PREFIX}DIRECTORY"
    return spec.partition("=")[0]


def check_encoder_independence(spec: str, encoder_name: str, provenance: Provenance) -> None:
    """Raise InputError if the encoder trained the generator, guided it or selected its checkpoint.

    Such a network would bias the scores in the generator's favor. Images of an unknown generator always pass.
    """
    generator = provenance.get_generator()
    if generator is None:
        return
    name, _, weights = spec.partition("=")
    model_id = weights or (DEFAULT_CLIP_MODEL if name == "clip" else name.removeprefix(_TIMM_PREFIX))
    training_networks = {*FEATURE_NETWORKS, RESNET18}
    is_used = model_id in training_networks or model_id in _iterate_strings(generator.settings)
    # A local copy, or a timm name without a tag, identifies only the architecture and may have the same weights.
    architectures = {_TIMM_PREFIX + network.partition(".")[0] for network in training_networks}
    if is_used or encoder_name in architectures:
        raise InputError(
            f"{model_id} is used to train or guide the generator, so it cannot evaluate the images independently. "
            "Choose another --encoder."
        )


def _iterate_strings(setting: object) -> Iterator[str]:
    """Yield the string values of nested settings. Any of them can be the name of a pretrained model."""
    if isinstance(setting, str):
        yield setting
    elif isinstance(setting, Mapping):
        yield from _iterate_strings(list(setting.values()))
    elif isinstance(setting, list | tuple):
        for element in setting:
            yield from _iterate_strings(element)


def _create_inception_encoder(weights: str, *, clean_resize: bool) -> Encoder:
    """Create the encoder of FID, or of clean-FID if `clean_resize` is true. They differ only in resizing."""
    device = get_device()
    path = Path(weights).expanduser() if weights else inception.download_standard_weights()
    network, digest = inception.load_inception(path, winograd=device.torch_device.type == "cpu")
    is_standard = digest == inception.STANDARD_HASH
    preprocess: Callable[[np.ndarray], torch.Tensor]
    if clean_resize:
        preprocess = partial(_resize_bicubic, size=inception.INPUT_SIZE)
        resize_method = "bicubic, antialiased, as in clean-FID"
        standard_name = "clean-FID"
    else:
        preprocess = inception.resize_like_tensorflow
        resize_method = "bilinear, as in TensorFlow 1"
        standard_name = "FID"
    return Encoder(
        name="Inception-v3",
        weights="the standard ones of 2015-12-05" if is_standard else f"not the standard ones; SHA-256 {digest[:16]}",
        feature_description=f"last pooling layer; frames resized to 299 px ({resize_method}); float32",
        preprocess=preprocess,
        network=device.move_module(network),
        frechet_name=standard_name if is_standard else _GENERIC_FRECHET_NAME,
        classifier=lambda features: features @ network.classifier.T,
        cpu_batch_size=16,
    )


def _create_clip_encoder(weights: str) -> Encoder:
    model_id = weights or DEFAULT_CLIP_MODEL
    clip = ClipModel(model_id)
    return Encoder(
        name="CLIP",
        weights=_describe_local_weights(Path(model_id)) or model_id,
        feature_description=f"image embedding; frames resized to {_CLIP_INPUT_SIZE} px (bicubic, antialiased)",
        preprocess=partial(_resize_bicubic, size=_CLIP_INPUT_SIZE),
        network=lambda images: clip.encode_images(images / 255),
        frechet_name="Fréchet CLIP distance",
        encode_texts=clip.encode_texts,
    )


def _create_timm_encoder(spec: str) -> Encoder:
    directory = _parse_local_directory(spec)
    if directory and not (directory / "model.safetensors").is_file():  # timm would unpickle another file
        raise InputError(f"{directory} has no model.safetensors. Save the model there with safe_serialization.")
    model = load_frozen_timm_model(spec.removeprefix(_TIMM_PREFIX))
    config = model.pretrained_cfg
    size = config["input_size"][-1]

    def extract_pre_logits(images: torch.Tensor) -> torch.Tensor:
        feature_maps = model.forward_features(normalize_images(images / 255, config))
        return model.forward_head(feature_maps, pre_logits=True)

    def compute_logits(features: torch.Tensor) -> torch.Tensor:
        return model.get_classifier()(features.to(get_device().torch_device)).cpu()

    return Encoder(
        name=_TIMM_PREFIX + config["architecture"] if directory else spec,
        weights=_describe_local_weights(directory) if directory else spec,
        feature_description=f"input of the classifier; frames resized to {size} px (bicubic, antialiased); float32",
        preprocess=partial(_resize_bicubic, size=size),
        network=extract_pre_logits,
        classifier=compute_logits if isinstance(model.get_classifier(), torch.nn.Linear) else None,
    )


def _parse_local_directory(spec: str) -> Path | None:
    """Return the PATH of "timm/local-dir:PATH", or None. timm also accepts the spelling `local_dir`."""
    if spec.replace("_", "-").lower().startswith(_LOCAL_TIMM_PREFIX):
        return Path(spec[len(_LOCAL_TIMM_PREFIX) :])
    return None


def _describe_local_weights(directory: Path) -> str:
    """Identify weights by their hash, since a path can name a person. Return "" if there is no safetensors file."""
    paths = sorted(directory.glob("*.safetensors"))
    if not paths:
        return ""
    digest = hash_bytes(b"".join(path.read_bytes() for path in paths))
    return f"a local copy; SHA-256 {digest}"


def _resize_bicubic(image: np.ndarray, size: int) -> torch.Tensor:
    """Resize to float (3, size, size) in 0..255 as clean-FID does (Parmar et al., 2022): antialiased, not rounded."""
    batch = torch.from_numpy(image).permute(2, 0, 1)[None].float()
    return F.interpolate(batch, (size, size), mode="bicubic", antialias=True)[0].clamp_(0, 255)


register_encoder("inception", partial(_create_inception_encoder, clean_resize=False))
register_encoder("clean-inception", partial(_create_inception_encoder, clean_resize=True))
register_encoder("clip", _create_clip_encoder)
