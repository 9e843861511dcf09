import pytest
import torch

from endosynth.generators.cascade.renderer import Renderer
from endosynth.generators.cascade.renderer_training import create_renderer_task
from endosynth.generators.cascade.settings import APPEARANCE_WIDTH, CascadeSettings, RendererSettings
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import TrainingTensors
from endosynth.training.step import StepRunner


@pytest.mark.slow
@pytest.mark.parametrize(("discriminator", "head_count"), [("small", 6), ("deep", 8), ("large", 8)])
def test_renderer_step_trains_every_discriminator_head(phantom, discriminator, head_count):
    conditioning = ConditioningSpec(classes=(), mask_classes=phantom.info.mask_classes, text_conditioned=False)
    data = TrainingTensors.from_dataset(phantom.select([0, 5]), 64, conditioning)
    renderer = Renderer(conditioning, RendererSettings(widths=(16, 16, 16), batch=2, discriminator=discriminator))

    def sample_context(indices, rng):
        return torch.ones(len(indices), APPEARANCE_WIDTH + conditioning.vector_width)

    task = create_renderer_task(renderer, data, sample_context, is_finetuning=True, lesion_weight=1)
    initial_weights = [head.projection.weight.clone() for head in task.auxiliary_modules]
    StepRunner(task).run_step(1, 4, seed=0)
    assert len(initial_weights) == head_count
    for head, initial_weight in zip(task.auxiliary_modules, initial_weights, strict=True):
        assert not torch.equal(head.projection.weight, initial_weight)


def test_finetuning_does_not_inherit_large_discriminator():
    parent = CascadeSettings(renderer=RendererSettings(discriminator="large", widths=(64, 64, 64)))
    inherited = CascadeSettings.model_validate(parent.get_finetuning_defaults())
    assert (inherited.renderer.discriminator, inherited.renderer.widths) == ("small", (64, 64, 64))


def test_finetuning_inherits_only_learning_rates_below_default():
    parent = CascadeSettings(scene={"learning_rate": 0.05}, renderer={"learning_rate": 0.001})
    inherited = CascadeSettings.model_validate(parent.get_finetuning_defaults())
    assert (inherited.scene.learning_rate, inherited.renderer.learning_rate) == (0.02, 0.001)
