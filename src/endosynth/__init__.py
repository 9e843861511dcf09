"""Synthetic endoscopy images, and the evidence on whether they are realistic, private and useful."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from endosynth.errors import InputError
from endosynth.progress import configure_logging

if TYPE_CHECKING:
    from endosynth.annotation.annotate import annotate as annotate
    from endosynth.auditing.audit import audit as audit
    from endosynth.auditing.encoders import Encoder as Encoder
    from endosynth.auditing.encoders import register_encoder as register_encoder
    from endosynth.data.torch_dataset import load_dataset as load_dataset
    from endosynth.downstream.deployment.module import load_predictor as load_predictor
    from endosynth.downstream.inference.predict import predict as predict
    from endosynth.downstream.models.registry import register_architecture as register_architecture
    from endosynth.generators.generation.generate import generate as generate
    from endosynth.generators.generation.pipeline import load_generator as load_generator
    from endosynth.generators.generation.synthetic_dataset import SyntheticDataset as SyntheticDataset
    from endosynth.generators.registry import register_generator as register_generator
    from endosynth.preparation.prepare import prepare as prepare
    from endosynth.preparation.sources.registry import register_layout as register_layout
    from endosynth.sharing.export import export as export
    from endosynth.sharing.verify import verify as verify
    from endosynth.study.compare import compare as compare
    from endosynth.study.demo import demo as demo
    from endosynth.study.download import download as download
    from endosynth.study.evaluate import evaluate as evaluate
    from endosynth.study.export_arms import export_arms as export_arms
    from endosynth.study.export_model import export_model as export_model
    from endosynth.study.run import run as run
    from endosynth.study.sweep import sweep as sweep
    from endosynth.study.train import train as train

__version__ = "0.2.0"

# These are imported on first use, so that `import endosynth` does not load PyTorch.
_MODULE_BY_NAME = {
    "Encoder": "auditing.encoders",
    "SyntheticDataset": "generators.generation.synthetic_dataset",
    "annotate": "annotation.annotate",
    "audit": "auditing.audit",
    "compare": "study.compare",
    "demo": "study.demo",
    "download": "study.download",
    "evaluate": "study.evaluate",
    "export": "sharing.export",
    "export_arms": "study.export_arms",
    "export_model": "study.export_model",
    "generate": "generators.generation.generate",
    "load_dataset": "data.torch_dataset",
    "load_generator": "generators.generation.pipeline",
    "load_predictor": "downstream.deployment.module",
    "predict": "downstream.inference.predict",
    "prepare": "preparation.prepare",
    "register_architecture": "downstream.models.registry",
    "register_encoder": "auditing.encoders",
    "register_generator": "generators.registry",
    "register_layout": "preparation.sources.registry",
    "run": "study.run",
    "sweep": "study.sweep",
    "train": "study.train",
    "verify": "sharing.verify",
}
_PUBLIC_PACKAGES = ("generators", "readers")

__all__ = ["InputError", *_MODULE_BY_NAME, *_PUBLIC_PACKAGES]

configure_logging()


def __getattr__(name: str) -> Any:
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"endosynth.{_MODULE_BY_NAME[name]}"), name)
    if name in _PUBLIC_PACKAGES:
        return import_module(f"endosynth.{name}")
    raise AttributeError(f"module 'endosynth' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
