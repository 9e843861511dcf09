"""Rendezvous (Nwoye et al., 2022): triplet recognition by attention over instrument, verb and target class maps."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional as F

from endosynth.downstream.models.probes import create_conv_block
from endosynth.pretrained.hub import load_timm_model
from endosynth.pretrained.normalization import normalize_imagenet

_WIDTH = 64
_DECODER_LAYER_COUNT = 8


class _GuidedAttentionBranch(nn.Module):
    """Predicts verb maps (channel attention) or target maps (position attention), guided by the instrument maps."""

    def __init__(self, in_channels: int, instrument_count: int, class_count: int, *, position_attention: bool) -> None:
        super().__init__()
        self.position_attention = position_attention
        self.context = create_conv_block(in_channels, _WIDTH, 3)
        self.query_key_value = nn.Conv2d(_WIDTH, 3 * _WIDTH, 1)
        self.guide = nn.Conv2d(instrument_count, 2 * _WIDTH, 1)
        self.gain = nn.Parameter(torch.full((), 0.1))
        self.maps = nn.Conv2d(_WIDTH, class_count, 1)

    def forward(self, features: torch.Tensor, instrument_maps: torch.Tensor) -> torch.Tensor:
        context = self.context(features)
        projections = torch.cat([self.query_key_value(context), self.guide(instrument_maps)], 1).flatten(2).chunk(5, 1)
        if self.position_attention:
            projections = tuple(projection.mT for projection in projections)
        query, key, value, guide_query, guide_key = projections
        affinity = (query @ key.mT) * (guide_query @ guide_key.mT) / query.shape[-1]
        attended = affinity.softmax(-1) @ value
        if self.position_attention:
            attended = attended.mT
        return self.maps(context + self.gain * attended.reshape_as(context))


class _DecoderLayer(nn.Module):
    """Each class map is a token. One head is self-attention over triplets, and three attend to the triplets' parts."""

    def __init__(self, head_sizes: Sequence[int]) -> None:
        super().__init__()
        triplet_count = head_sizes[0]
        concatenated_channels = len(head_sizes) * triplet_count
        self.queries = nn.Conv2d(triplet_count, concatenated_channels, 1)
        self.keys_and_values = nn.ModuleList(nn.Conv2d(size, 2 * size, 1) for size in head_sizes)
        self.merge = nn.Sequential(nn.Conv2d(concatenated_channels, triplet_count, 1), nn.BatchNorm2d(triplet_count))
        self.feed_forward = nn.Sequential(
            create_conv_block(triplet_count, triplet_count, 3), nn.Conv2d(triplet_count, triplet_count, 1)
        )
        self.gains = nn.Parameter(torch.full((2,), 0.1))  # small residual scales: the layer starts near the identity

    def forward(self, triplet_maps: torch.Tensor, part_maps: Sequence[torch.Tensor]) -> torch.Tensor:
        queries = self.queries(triplet_maps).flatten(2).chunk(len(part_maps) + 1, 1)
        heads = []
        for query, projection, maps in zip(queries, self.keys_and_values, [triplet_maps, *part_maps], strict=True):
            key, value = projection(maps).flatten(2).chunk(2, 1)
            heads.append(F.scaled_dot_product_attention(query, key, value))
        attended = torch.cat(heads, 1).unflatten(2, triplet_maps.shape[-2:])
        triplet_maps = triplet_maps + self.gains[0] * self.merge(attended)
        return triplet_maps + self.gains[1] * self.feed_forward(triplet_maps)


class Rendezvous(nn.Module):
    """Maps images (n, 3, h, w) in 0..1 to the concatenated logits of triplets, instruments, verbs and targets.

    `head_sizes` holds the number of classes of each of the four.
    """

    def __init__(self, encoder: str, head_sizes: Sequence[int], *, pretrained: bool) -> None:
        super().__init__()
        triplet_count, instrument_count, verb_count, target_count = head_sizes
        self.body = load_timm_model(encoder, pretrained, features_only=True, out_indices=(-1,))
        channels = self.body.feature_info.channels()[0]
        self.instruments = nn.Sequential(create_conv_block(channels, _WIDTH, 3), nn.Conv2d(_WIDTH, instrument_count, 1))
        self.verbs = _GuidedAttentionBranch(channels, instrument_count, verb_count, position_attention=False)
        self.targets = _GuidedAttentionBranch(channels, instrument_count, target_count, position_attention=True)
        self.bottleneck = nn.Sequential(create_conv_block(channels, 256, 1), nn.Conv2d(256, triplet_count, 1))
        self.layers = nn.ModuleList(_DecoderLayer(head_sizes) for _ in range(_DECODER_LAYER_COUNT))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.body(normalize_imagenet(images))[0]
        instrument_maps = self.instruments(features)
        part_maps = [instrument_maps, self.verbs(features, instrument_maps), self.targets(features, instrument_maps)]
        triplet_maps = self.bottleneck(features)
        for layer in self.layers:
            triplet_maps = layer(triplet_maps, part_maps)
        return torch.cat([triplet_maps, *part_maps], 1).amax((2, 3))
