import pytest
import torch

from endosynth.errors import InputError
from endosynth.generators.registry import parse_generator_settings
from endosynth.training.loop import TrainingTask, fit
from endosynth.training.rng import seed_global_rng


def test_settings_report_missing_bitsandbytes(phantom, monkeypatch):
    monkeypatch.setattr("endosynth.generators.stable_diffusion.settings.find_spec", lambda name: None)
    settings = parse_generator_settings({"name": "dreambooth-lora", "training": {"optimiser": "adamw-8bit"}})
    with pytest.raises(InputError, match="pip install bitsandbytes"):
        settings.validate_dataset(phantom)


@pytest.mark.slow
def test_adamw_8bit_resumes_exactly(tmp_path):
    pytest.importorskip("bitsandbytes")
    from endosynth.generators.stable_diffusion.adamw_8bit import ResumableAdamW8bit

    def train(steps, checkpoint):
        with seed_global_rng(0):
            network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
        optimizer = ResumableAdamW8bit(network.parameters(), 1e-2)

        def compute_losses(rng):
            yield "loss", network(torch.randn(4, 64, generator=rng)).square().mean()

        task = TrainingTask(network, {"loss": [optimizer]}, compute_losses, schedule=lambda progress: 1)
        fit(task, steps, 0, checkpoint=checkpoint)
        assert optimizer.state[network[0].weight]["state1"].dtype == torch.uint8
        return network[0].weight

    train(3, tmp_path / "resumed.safetensors")
    assert torch.equal(train(6, tmp_path / "resumed.safetensors"), train(6, tmp_path / "uninterrupted.safetensors"))
