"""Winograd convolution (Lavin and Gray, 2016) for frozen networks, with up to four times fewer multiplications.

cuDNN selects this algorithm automatically, but PyTorch's CPU kernels do not implement it.
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

# Each point is paired with its reciprocal, which minimizes rounding error.
_INTERPOLATION_POINTS = (0, 1, -1, 2, -2, 1 / 2, -1 / 2, 4 / 3, -4 / 3, 3 / 4, -3 / 4)
_TILE_SIZE_BY_KERNEL_SIZE = {1: 1, 3: 4, 5: 4, 7: 6}  # outputs per tile, along one axis
_TILES_PER_CHUNK = 150  # small enough to stay in the processor cache


class WinogradConvolution(nn.Module):
    """A stride-1 convolution followed by ReLU, for channels-last inputs (n, channels, h, w)."""

    input_transform: torch.Tensor
    transformed_kernels: torch.Tensor
    output_transform: torch.Tensor
    bias: torch.Tensor

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor, padding: tuple[int, int]) -> None:
        super().__init__()
        self.kernel_size = tuple(weight.shape[2:])
        self.padding = padding
        vertical_matrices = _compute_toom_cook_matrices(weight.shape[2])
        horizontal_matrices = _compute_toom_cook_matrices(weight.shape[3])
        input_transform, kernel_transform, output_transform = (
            torch.from_numpy(np.kron(vertical, horizontal))
            for vertical, horizontal in zip(vertical_matrices, horizontal_matrices, strict=True)
        )
        # p: interpolation point, k: kernel position, o: output channel, i: input channel.
        transformed_kernels = torch.einsum("pk,oik->pio", kernel_transform, weight.double().flatten(2))
        self.register_buffer("input_transform", input_transform.float())
        self.register_buffer("transformed_kernels", transformed_kernels.float().contiguous())
        self.register_buffer("output_transform", output_transform.float())
        self.register_buffer("bias", bias)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        batch_size, in_channels, input_height, input_width = inputs.shape
        kernel_height, kernel_width = self.kernel_size
        top, left = self.padding
        out_channels = len(self.bias)
        height = input_height + 2 * top - kernel_height + 1
        width = input_width + 2 * left - kernel_width + 1
        tile_height = _TILE_SIZE_BY_KERNEL_SIZE[kernel_height]
        tile_width = _TILE_SIZE_BY_KERNEL_SIZE[kernel_width]

        # Pad the bottom and the right further, to a whole number of tiles.
        bottom = top + -height % tile_height
        right = left + -width % tile_width
        padded = F.pad(inputs.permute(0, 2, 3, 1), (0, 0, left, right, top, bottom))
        tiles = padded.unfold(1, tile_height + kernel_height - 1, tile_height)
        tiles = tiles.unfold(2, tile_width + kernel_width - 1, tile_width)
        row_count, column_count = tiles.shape[1:3]

        outputs = inputs.new_empty(batch_size, row_count, tile_height, column_count, tile_width, out_channels)
        point_count = len(self.input_transform)
        rows_per_chunk = max(1, _TILES_PER_CHUNK // (batch_size * column_count))
        for chunk, output_chunk in zip(tiles.split(rows_per_chunk, 1), outputs.split(rows_per_chunk, 1), strict=True):
            transformed = self.input_transform @ chunk.permute(4, 5, 0, 1, 2, 3).reshape(point_count, -1)
            products = transformed.view(point_count, -1, in_channels) @ self.transformed_kernels
            convolved = self.output_transform @ products.flatten(1)
            convolved = convolved.view(tile_height, tile_width, batch_size, -1, column_count, out_channels)
            torch.add(convolved.permute(2, 3, 0, 4, 1, 5), self.bias, out=output_chunk).relu_()
        outputs = outputs.view(batch_size, row_count * tile_height, column_count * tile_width, out_channels)
        return outputs[:, :height, :width].permute(0, 3, 1, 2)


def _compute_toom_cook_matrices(kernel_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return Bᵀ, G and Aᵀ such that Aᵀ[(G kernel) * (Bᵀ inputs)] is one tile of the 1-D cross-correlation."""
    tile_size = _TILE_SIZE_BY_KERNEL_SIZE[kernel_size]
    input_size = tile_size + kernel_size - 1
    points = np.array(_INTERPOLATION_POINTS[: input_size - 1], float)

    def make_evaluation_matrix(coefficient_count: int) -> np.ndarray:
        """Return the matrix that evaluates a polynomial at `points` and at infinity."""
        return np.vstack([np.vander(points, coefficient_count, increasing=True), np.eye(coefficient_count)[-1]])

    input_transform = np.linalg.inv(make_evaluation_matrix(input_size)).T
    return input_transform, make_evaluation_matrix(kernel_size), make_evaluation_matrix(tile_size).T
