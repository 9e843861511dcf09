import pytest
import torch

from endosynth.generators.cascade.appearance import AppearanceEncoder
from endosynth.generators.cascade.settings import APPEARANCE_WIDTH
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import TrainingTensors
from endosynth.generators.registry import GENERATOR_SPECS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def splits(phantom):
    conditioning = ConditioningSpec.from_dataset(phantom, GENERATOR_SPECS["cascade"].capabilities)
    return [TrainingTensors.from_dataset(phantom.split(name), 64, conditioning) for name in ("train", "val")]


@pytest.fixture(scope="module")
def encoder_and_codes(splits):
    encoder = AppearanceEncoder()
    return encoder, encoder.fit_codes(*splits, keep_axes=False)


def test_appearance_codes_are_standardized(splits, encoder_and_codes):
    _, (train_codes, val_codes) = encoder_and_codes
    assert [train_codes.shape, val_codes.shape] == [(len(data), APPEARANCE_WIDTH) for data in splits]
    assert torch.allclose(train_codes.T.cov(correction=0), torch.eye(APPEARANCE_WIDTH), atol=0.05)


def test_appearance_codes_do_not_encode_the_class(splits, encoder_and_codes):
    train_data, _ = splits
    _, (train_codes, _) = encoder_and_codes
    for name in train_data.conditioning.classes:
        assert train_codes[[name in labels for labels in train_data.labels]].mean(0).abs().max() < 0.2


def test_keep_axes_preserves_axes_and_signal_scale(splits, encoder_and_codes):
    _, val_data = splits
    fitted_encoder, _ = encoder_and_codes
    encoder = AppearanceEncoder()
    encoder.load_state_dict(fitted_encoder.state_dict())
    encoder.fit_codes(val_data, val_data, keep_axes=True)
    assert torch.equal(encoder.axes, fitted_encoder.axes)
    assert encoder.signal_scale == fitted_encoder.signal_scale


def test_signal_scale_is_lower_for_fewer_images(splits, encoder_and_codes):
    _, val_data = splits
    fitted_encoder, _ = encoder_and_codes
    encoder = AppearanceEncoder()
    encoder.fit_codes(val_data, val_data, keep_axes=False)
    assert encoder.signal_scale < fitted_encoder.signal_scale / 2
