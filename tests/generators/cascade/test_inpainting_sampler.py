"""The sampler settings that apply to inpainting."""

import pytest
import torch

from endosynth.generators.cascade import scene
from endosynth.generators.cascade.settings import APPEARANCE_WIDTH, CascadeSettings
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.migration.generators import migrate_generator_settings

VALUES = {"name": "cascade", "scene": {"widths": [16, 16, 16], "sampling_steps": 5, "churn": 0.5}}


@pytest.mark.parametrize(("values", "expected"), [(VALUES, (12, 1.0)), (migrate_generator_settings(VALUES), (5, 0.5))])
def test_inpainting_keeps_sampler_of_version_1_model(values, expected, monkeypatch):
    calls = []

    def record_sampler(denoise, latents, sigmas, rngs, churn):
        calls.append((len(sigmas), churn))
        return latents

    monkeypatch.setattr(scene, "sample_dpm_solver_2m", record_sampler)
    conditioning = ConditioningSpec(classes=(), mask_classes=(), text_conditioned=False)
    model = scene.SceneModel(8, conditioning, CascadeSettings.model_validate(values).scene)
    ones = torch.ones(1, 1, 8, 8)
    known = scene.KnownScenes(torch.zeros(1, 3, 8, 8), ones)
    model.sample(ones, torch.zeros(1, APPEARANCE_WIDTH + 1), [torch.Generator()], known=known)
    assert calls == [expected]
