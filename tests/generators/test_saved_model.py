import json
import shutil

import pytest
import torch

from endosynth.errors import InputError
from endosynth.generators.saved_model import CARD_FILE, WEIGHTS_FILE, Model, resolve_model_directory
from endosynth.io.records import FORMAT_VERSION
from endosynth.io.tensors import load_tensors, save_tensors


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(resolve_model_directory("starter"), tmp_path / "model")


def test_load_converts_float16_weights_to_float32(model_directory):
    tensors = load_tensors(model_directory / WEIGHTS_FILE)
    half_tensors = {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    save_tensors(model_directory / WEIGHTS_FILE, half_tensors)
    model = Model.load(model_directory)
    for name, tensor in model.generator.state_dict().items():
        assert tensor.dtype == torch.float32
        assert torch.equal(tensor.cpu(), half_tensors[f"generator.{name}"].float())


def test_load_names_truncated_weights_file(model_directory):
    path = model_directory / WEIGHTS_FILE
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"weights\.safetensors cannot be read"):
        Model.load(model_directory)


def test_load_rejects_weights_that_do_not_match_card(model_directory):
    save_tensors(model_directory / WEIGHTS_FILE, {"generator.unknown": torch.zeros(1)})
    with pytest.raises(InputError, match=r"weights\.safetensors does not match model\.json"):
        Model.load(model_directory)


def test_load_rejects_newer_format_before_validating_content(tmp_path):
    card = {"format_version": FORMAT_VERSION + 1, "settings": {"name": "unknown"}}
    (tmp_path / CARD_FILE).write_text(json.dumps(card))
    with pytest.raises(InputError, match=rf"model\.json has format version {FORMAT_VERSION + 1}.*Upgrade"):
        Model.load(tmp_path)
