import torch

from endosynth.generators.cascade.lesion_weights import compute_lesion_emphasis
from endosynth.generators.registry import parse_generator_settings
from endosynth.migration.generators import migrate_generator_settings


def test_compute_lesion_emphasis_is_larger_for_smaller_lesions():
    label_channels = torch.zeros(3, 2, 16, 16)
    label_channels[:, 0] = 1
    label_channels[0, 1, 4:6, 4:6] = 1
    label_channels[1, 1, 4:12, 4:12] = 1
    emphasis = compute_lesion_emphasis(label_channels)
    assert emphasis[:, 0, 4, 4].tolist() == [8, 1, 0]
    assert not emphasis[:, 0, 0].any()


def test_lesion_weight_is_zero_for_version_1_settings_but_not_when_finetuning_them():
    stored = parse_generator_settings({"name": "cascade"}).model_dump(exclude={"lesion_weight"})
    settings = parse_generator_settings(migrate_generator_settings(stored))
    assert settings.lesion_weight == 0
    assert parse_generator_settings(settings.get_finetuning_defaults()).lesion_weight == 1
