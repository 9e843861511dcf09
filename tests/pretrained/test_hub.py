import io
import shutil

import pytest
import sentencepiece
import transformers
from huggingface_hub import constants

from endosynth.annotation.settings import DEFAULT_SAM_MODEL
from endosynth.downstream.models.networks import SmpSegmenter
from endosynth.pretrained import hub
from endosynth.pretrained.dinov2 import DINOV2_WEIGHTS
from endosynth.pretrained.text_encoders import SENTENCE_ENCODER

pytestmark = pytest.mark.slow


def test_default_models_have_pinned_revisions(downloaded_models):
    names = {*downloaded_models.weights, DINOV2_WEIGHTS, DEFAULT_SAM_MODEL, hub.DEFAULT_CLIP_MODEL}
    assert names <= hub.PINNED_REVISIONS.keys()


def test_pinned_models_load_offline_without_main_branch(downloaded_models, no_network, tmp_path, monkeypatch):
    for name in (SENTENCE_ENCODER, f"timm/{hub.RESNET18}"):
        cache_name = "--".join(["models", *name.split("/")])
        ignored = shutil.ignore_patterns("blobs", "refs")
        shutil.copytree(downloaded_models.folders[0] / cache_name, tmp_path / cache_name, ignore=ignored)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    hub.load_timm_model("resnet18")
    SmpSegmenter("unet", hub.RESNET18, 1, pretrained=True)
    hub.load_transformers_model(SENTENCE_ENCODER)
    hub.load_processor(SENTENCE_ENCODER, transformers.AutoTokenizer)


def test_load_processor_reads_t5_tokenizer_with_only_sentencepiece_file(tmp_path):
    """T5 v1.1 has no tokenizer.json, and converting its spiece.model requires protobuf."""
    model_file = io.BytesIO()
    sentences = ["a polyp in the colon", "grasper retracts the gallbladder", "normal mucosa"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences), model_writer=model_file, vocab_size=24, minloglevel=2
    )
    (tmp_path / "spiece.model").write_bytes(model_file.getvalue())
    transformers.T5Config().save_pretrained(tmp_path)
    tokenizer = hub.load_processor(str(tmp_path), transformers.AutoTokenizer)
    assert tokenizer.decode(tokenizer("a polyp").input_ids, skip_special_tokens=True) == "a polyp"
