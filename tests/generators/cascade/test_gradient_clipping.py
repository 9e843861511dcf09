import torch

from endosynth.generators.cascade.scene import SceneModel
from endosynth.generators.cascade.scene_training import create_scene_task
from endosynth.generators.cascade.settings import APPEARANCE_WIDTH, SceneSettings
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import TrainingTensors
from endosynth.training.step import StepRunner


def test_outlier_batch_does_not_dominate_scene_momentum(phantom):
    conditioning = ConditioningSpec(classes=(), mask_classes=(), text_conditioned=False)
    data = TrainingTensors.from_dataset(phantom.select([0, 5]), 64, conditioning)
    model = SceneModel(8, conditioning, SceneSettings(widths=(16, 16, 16), batch=2))
    torch.nn.init.constant_(model.main.head.weight, 100)  # makes the loss and the gradients huge

    def sample_context(indices, rng):
        return torch.ones(len(indices), APPEARANCE_WIDTH + conditioning.vector_width)

    task = create_scene_task(model, data, sample_context, is_finetuning=True, lesion_weight=0)
    losses = StepRunner(task).run_step(1, 4, seed=0)
    muon, _ = task.optimizers["scene"]
    assert losses["scene"] > 1000
    assert 0 < torch.nn.utils.get_total_norm([state["velocity"] for state in muon.state.values()]) < 1
