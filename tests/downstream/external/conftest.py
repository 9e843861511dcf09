import sys
from dataclasses import replace

import numpy as np
import pytest

from endosynth.downstream.models import registry

FACTORY_SOURCE = """
from torch import nn

def create_network(config):
    layers = [nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, config.output_count, 3, 2, 1)]
    if config.target.task == "classification":
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers)

def create_classifier(num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))

def create_string(config):
    return "network"
"""


@pytest.fixture(scope="module")
def factory(tmp_path_factory):
    """The MODULE:FUNCTION of a tiny network for any task."""
    directory = tmp_path_factory.mktemp("factory")
    (directory / "tiny_networks.py").write_text(FACTORY_SOURCE)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(directory)
        monkeypatch.setattr(registry, "_specs", dict(registry._specs))
        yield "tiny_networks:create_network"
    sys.modules.pop("tiny_networks", None)


@pytest.fixture(scope="session")
def generated(unseen_phantom, tmp_path_factory):
    """Other phantom patients, declared as generated images."""
    images = unseen_phantom.select(np.arange(8))
    table = images.table.assign(origin="synthetic", split="train", source="")
    return replace(images, table=table).copy_to(tmp_path_factory.mktemp("generated") / "images")


@pytest.fixture(scope="module")
def compare_tiny(phantom, generated, factory, tmp_path_factory):
    """A function that compares the tiny network on a task, without the planner's timing or the copy check."""
    from endosynth.downstream.models.user_model import import_architecture
    from endosynth.downstream.settings import CompareSettings
    from endosynth.study.comparison_stage import run_comparison
    from endosynth.study.planning.plan import Plan

    def compare_on_task(task, directory=None, real=phantom, **options):
        import_architecture(factory)
        defaults = {"size": 64, "steps": 12, "batch": 8, "reviews": 1, "seeds": 3, "learning_rate": 0.05}
        defaults["arms"] = ("real_light", "real_strong", "real_plus_synthetic")
        plan = Plan(compare=CompareSettings(model=factory, task=task, **defaults | options))
        directory = directory or tmp_path_factory.mktemp(task)
        return run_comparison(real, generated, plan, directory, None).set_output_directory(directory)

    return compare_on_task
