import pytest
import torch
from safetensors.torch import load_file

from endosynth.errors import InputError
from endosynth.generators.stable_diffusion.loading import load_pipeline

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("component", "pickle_name"), [("unet", "diffusion_pytorch_model.bin"), ("text_encoder", "pytorch_model.bin")]
)
def test_load_pipeline_rejects_pickled_weights(write_checkpoint, component, pickle_name):
    base = write_checkpoint("plain")
    (weights_path,) = (base / component).glob("*.safetensors")
    torch.save(load_file(weights_path), base / component / pickle_name)
    weights_path.unlink()
    with pytest.raises(InputError, match=r"(?s)plain cannot be loaded.*safetensors"):
        load_pipeline(str(base), inpainting=False)


@pytest.mark.parametrize(("name", "inpainting", "remedy"), [("inpainting", False, "true"), ("plain", True, "false")])
def test_load_pipeline_rejects_wrong_inpainting_setting(write_checkpoint, name, inpainting, remedy):
    with pytest.raises(InputError, match=rf"generator\.inpainting = {remedy}"):
        load_pipeline(str(write_checkpoint(name)), inpainting=inpainting)
