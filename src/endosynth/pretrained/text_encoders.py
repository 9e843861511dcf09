"""Frozen text encoders: MiniLM sentence embeddings, and T5 token embeddings (Raffel et al., 2020)."""

__lazy_modules__ = ["transformers"]

from collections.abc import Sequence
from functools import lru_cache
from itertools import batched
from typing import Any

import torch
import transformers
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from endosynth.device_selection import cache_per_device
from endosynth.pretrained.hub import load_frozen_model_and_processor, load_processor, load_transformers_model
from endosynth.training.device import get_device

SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCE_WIDTH = 384
T5_MAX_TOKENS = 128  # per prompt, as in Imagen
TEXT_BATCH_SIZE = 64
_ACCELERATOR_LENGTH_MULTIPLE = 32  # cuDNN compiles an attention kernel for each sequence length


@cache_per_device
def load_sentence_encoder() -> tuple[Any, Any]:
    """Return the frozen MiniLM model, on the device, and its tokenizer."""
    tokenizer = load_processor(SENTENCE_ENCODER, transformers.AutoTokenizer)
    return load_transformers_model(SENTENCE_ENCODER).to(get_device().torch_device), tokenizer


@torch.no_grad()
def embed_texts(texts: Sequence[str]) -> torch.Tensor:
    """Return mean-pooled, L2-normalized MiniLM embeddings (n, 384), on the CPU."""
    model, tokenizer = load_sentence_encoder()
    token_sums = []
    for batch in batched(texts, TEXT_BATCH_SIZE):
        inputs = tokenizer(list(batch), padding=True, truncation=True, return_tensors="pt")
        inputs = inputs.to(get_device().torch_device)
        tokens = model(**inputs).last_hidden_state
        token_sums.append((tokens * inputs["attention_mask"][..., None]).sum(1).cpu())
    return F.normalize(torch.cat(token_sums), dim=1)


@cache_per_device
def load_t5(name: str) -> tuple[Any, Any]:
    """Return the frozen T5 encoder `name` (a Hub repository or a directory), on the device, and its tokenizer."""
    return load_frozen_model_and_processor(name, "t5", transformers.T5EncoderModel, transformers.AutoTokenizer)


def get_t5_width(name: str) -> int:
    encoder, _ = load_t5(name)
    return encoder.config.d_model


def encode_t5(name: str, prompts: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return zero-padded embeddings (n, length, width) and a boolean attention mask (n, length), on the device."""
    embeddings = [_encode_t5_prompt(name, prompt) for prompt in prompts]
    lengths = torch.tensor([len(embedding) for embedding in embeddings])
    device = get_device()
    padded = device.move_tensor(pad_sequence(embeddings, batch_first=True))
    if device.is_accelerator:
        padded = F.pad(padded, (0, 0, 0, -padded.shape[1] % _ACCELERATOR_LENGTH_MULTIPLE))
    return padded, device.move_tensor(torch.arange(padded.shape[1]) < lengths[:, None])


@lru_cache(maxsize=8192)
@torch.no_grad()
def _encode_t5_prompt(name: str, prompt: str) -> torch.Tensor:
    """Encode one prompt in float32, so that the cached result does not depend on the batch or on autocast."""
    encoder, tokenizer = load_t5(name)
    device = get_device().torch_device
    input_ids = tokenizer(prompt, truncation=True, max_length=T5_MAX_TOKENS, return_tensors="pt").input_ids
    with torch.autocast(device.type, enabled=False):
        return encoder(input_ids.to(device)).last_hidden_state[0].float().cpu()
