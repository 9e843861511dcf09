"""The tasks that commands.py times against other libraries, implemented with the other benchmarks' code.

They run in the small input's directory. Each imports only what it needs, so that peak memory use is comparable.
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

IMAGE_COUNT = 20  # to generate, and in each set that is scored
SEGMENTER_SETTINGS = {"size": 128, "steps": 12, "batch": 8}

_SCORING_DIRECTORY = Path("scored")
_IMAGE_DIRECTORIES = [_SCORING_DIRECTORY / "a", _SCORING_DIRECTORY / "b"]
_INCEPTION_WEIGHTS = _SCORING_DIRECTORY / "weights.pth"


def write_scoring_inputs():
    import scores

    shutil.rmtree(_SCORING_DIRECTORY, ignore_errors=True)
    _SCORING_DIRECTORY.mkdir()
    scores.write_image_sets(Path("frames", "images"), IMAGE_COUNT, _SCORING_DIRECTORY)
    scores.write_weights(_INCEPTION_WEIGHTS)


def score_with_endosynth():
    import scores

    shutil.rmtree(_SCORING_DIRECTORY / "cache", ignore_errors=True)
    scores.score_with_endosynth(_IMAGE_DIRECTORIES, _INCEPTION_WEIGHTS, "inception")


def score_with_torch_fidelity():
    import scores

    scores.score_with_torch_fidelity(_IMAGE_DIRECTORIES, _INCEPTION_WEIGHTS)


def score_with_clean_fid():
    import scores

    scores.score_with_clean_fid(_IMAGE_DIRECTORIES, _INCEPTION_WEIGHTS)


def generate_with_endosynth():
    import endosynth

    with TemporaryDirectory() as output_directory:
        endosynth.generate(n=IMAGE_COUNT, out=output_directory)


def generate_with_diffusers():
    """The network is untrained, which does not affect its speed."""
    import peers
    import torch

    ddpm = peers.create_ddpm(64, width=16)
    ddpm.network.eval()
    with torch.no_grad():
        for batch in torch.arange(IMAGE_COUNT).split(8):
            ddpm.sample(len(batch))


def train_with_endosynth():
    from endosynth.data.dataset import Dataset
    from endosynth.downstream.inference.predictor import Predictor
    from endosynth.downstream.settings import CompareSettings

    settings = CompareSettings(model="unet:resnet18", reviews=1, **SEGMENTER_SETTINGS)
    Predictor.fit(Dataset.open(Path("prepare")), settings, seed=0)


def train_with_plain_loop():
    import segmenter

    from endosynth.data.dataset import Dataset

    segmenter.train_reference_segmenter(
        Dataset.open(Path("prepare")).split("train"),
        decoder="unet",
        encoder="resnet18",
        size=SEGMENTER_SETTINGS["size"],
        steps=SEGMENTER_SETTINGS["steps"],
        batch_size=SEGMENTER_SETTINGS["batch"],
    )
