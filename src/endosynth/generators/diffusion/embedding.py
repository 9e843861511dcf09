"""The joint image-text embedding that `dalle2` and `clip-guided` use."""

from endosynth.errors import InputError
from endosynth.generators.diffusion.settings import FITTED_EMBEDDING, EmbeddingSettings
from endosynth.generators.diffusion.stages import FilledImages, downsample_images
from endosynth.pretrained.image_text import ClipModel, FittedImageTextModel, ImageTextModel, PairedFeatures
from endosynth.training.memory_map import concatenate_chunks


def create_embedding(settings: EmbeddingSettings) -> ImageTextModel:
    """Return a pretrained CLIP, or an untrained embedding that is fitted before the diffusion models."""
    if settings.model == FITTED_EMBEDDING:
        return FittedImageTextModel(settings.size, settings.width)
    try:
        return ClipModel(settings.model)
    except InputError as error:
        raise InputError(
            f'{error}\nTo fit an embedding on your frames and prompts instead, set model = "{FITTED_EMBEDDING}" under '
            "[generator.embedding] in the --config file."
        ) from error


def encode_training_pairs(
    embedding: ImageTextModel, data: FilledImages, prompts: list[list[str]], size: int
) -> PairedFeatures:
    """Return the frozen features of the images, downsampled to `size`, and of their prompts.

    The images have their border filled in, because its shape often reveals the recording device and thus the finding.
    """
    batches = (downsample_images(batch.float(), size).round().byte() for batch in data.images.split(64))
    return embedding.encode_pairs(concatenate_chunks(batches, len(data.images)), prompts)
