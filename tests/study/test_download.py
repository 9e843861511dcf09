import ast
import shutil
import socket
import threading
from pathlib import Path

import pytest
import timm
from huggingface_hub import constants
from transformers import AutoTokenizer

import endosynth
from endosynth.downstream.models import registry as architecture_registry
from endosynth.downstream.models.registry import TIMM_ALIASES
from endosynth.generators.spec import PretrainedWeights
from endosynth.pretrained import hub
from endosynth.pretrained.text_encoders import SENTENCE_ENCODER

pytestmark = pytest.mark.slow


@pytest.fixture
def list_additional_weights(downloaded_models, monkeypatch):
    """Return the names that `download` adds to the default ones, without loading anything."""
    monkeypatch.setattr(PretrainedWeights, "load", lambda _: None)
    return lambda **arguments: set(endosynth.download(**arguments).weights) - set(downloaded_models.weights)


def test_downloaded_weights_load_offline_after_one_connection_attempt(downloaded_models, no_network):
    assert endosynth.download() == downloaded_models
    assert len(no_network) == 1
    assert not constants.HF_HUB_OFFLINE


def test_download_covers_every_timm_model_outside_architecture_registry(downloaded_models):
    constants_in_source = {
        node.value
        for path in Path(endosynth.__file__).parent.rglob("*.py")
        if path != Path(architecture_registry.__file__)
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant)
    }
    expected = {f"timm/{name}" for name in constants_in_source.intersection(timm.list_pretrained())}
    assert expected
    assert {name for name in downloaded_models.weights if name.startswith("timm/")} == expected


def test_download_adds_weights_of_config(list_additional_weights, tmp_path):
    config = tmp_path / "study.toml"
    config.write_text(
        'generator = [{name = "dalle2", embedding = {model = "a/clip"}}, {name = "dreambooth-lora", base = "a/base"}]\n'
        'masks = {sam = "a/sam"}\n'
        'compare = {model = ["deit", "unet:resnet34"]}'
    )
    expected = {"a/clip", "a/base", "a/sam", f"timm/{TIMM_ALIASES['deit']}", "timm/resnet34"}
    assert list_additional_weights(config=config) == expected


def test_download_adds_weights_of_generators(list_additional_weights):
    expected = {"google-t5/t5-small", "google/t5-v1_1-base"}
    assert list_additional_weights(generator="imagen,imagen:paper,dalle2:tiny") == expected


def test_download_adds_weights_of_model_and_encoder(list_additional_weights):
    assert list_additional_weights(model="vit", encoder="clip") == {f"timm/{TIMM_ALIASES['vit']}", "clip"}


def test_download_rejects_unknown_generator():
    with pytest.raises(endosynth.InputError, match=r"'imagine'.*Choose from"):
        endosynth.download(generator="imagine")


@pytest.mark.parametrize(
    ("load_model", "name"), [(hub.load_timm_model, "resnet18"), (hub.load_transformers_model, SENTENCE_ENCODER)]
)
def test_missing_model_error_names_download_command_without_retrying(
    no_network, tmp_path, monkeypatch, load_model, name
):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(endosynth.InputError, match=rf"(?s){name} cannot be loaded.*`endosynth download`.*{tmp_path}"):
        load_model(name)
    assert len(no_network) == 1


def test_cached_model_loads_without_waiting_for_unresponsive_network(downloaded_models, no_network, monkeypatch):
    model_loaded = threading.Event()
    failing_getaddrinfo = socket.getaddrinfo

    def hanging_getaddrinfo(host, *_):
        model_loaded.wait(60)
        failing_getaddrinfo(host)

    monkeypatch.setattr(socket, "getaddrinfo", hanging_getaddrinfo)
    monkeypatch.setattr(hub, "HUB_TIMEOUT_SECONDS", 0.05)
    hub.load_timm_model(TIMM_ALIASES["resnet18"])
    assert not no_network
    model_loaded.set()


@pytest.mark.parametrize("missing_files", [["model.safetensors"], ["tokenizer.json", "vocab.txt"]])
def test_incomplete_download_raises(downloaded_models, no_network, tmp_path, monkeypatch, missing_files):
    cache_name = "--".join(["models", *SENTENCE_ENCODER.split("/")])
    ignored = shutil.ignore_patterns("blobs", *missing_files)
    shutil.copytree(downloaded_models.folders[0] / cache_name, tmp_path / cache_name, ignore=ignored)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(endosynth.InputError, match=r"(?s)MiniLM.*`endosynth download`"):
        hub.load_transformers_model(SENTENCE_ENCODER)
        hub.load_processor(SENTENCE_ENCODER, AutoTokenizer)
