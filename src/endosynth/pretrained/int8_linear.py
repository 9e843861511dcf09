"""Linear layers with 8-bit weights and inputs. With AVX2, oneDNN runs them twice as fast as in float32."""

import numpy as np
import torch

from endosynth.training.device import get_device, is_float32_forced

_UINT8_MAX = 255
_INT8_MAX = 127
_CENTERED_ZERO_POINT = 128
_BOUNDED_ZERO_POINT = 32
_DEVIATION_OFFSET = 0.1  # of the mean standard deviation; a column may vary more than its samples show
_MIN_MAGNITUDE = 1e-12  # keeps the scale of a row of zeros finite


def is_int8_preferred() -> bool:
    """Return whether the device is an x86 CPU with AVX2 and without bfloat16, and float32 is not forced."""
    device = get_device()
    if device.is_accelerator or device.bfloat16 or is_float32_forced():
        return False
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


class Int8Linear:
    """Approximates `inputs @ weight.T + bias` on a CPU.

    Each row of the inputs has its own scale, so no value is clipped and no row depends on the others.

    Args:
        weight: float32 (out_features, in_features), with an even `in_features`.
        bias: float32 (out_features,).
        samples: Typical inputs (rows, in_features). Inputs that differ from them are only less precise.
        min_input: A small negative lower bound of the inputs, as after GELU. Most levels then cover positive values.
    """

    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor, samples: torch.Tensor, min_input: float | None = None
    ) -> None:
        self.min_input = min_input
        self.input_mean = samples.mean(0)
        if min_input is None:
            # Outlier columns are moved halfway from the inputs into the weights (SmoothQuant, Xiao et al., 2023).
            deviations = (samples - self.input_mean).square_().mean(0).sqrt_()
            deviations += _DEVIATION_OFFSET * deviations.mean()
            column_norms = weight.square().sum(0).sqrt_()
            self.input_gains = ((column_norms + _MIN_MAGNITUDE) / (deviations + _MIN_MAGNITUDE)).sqrt_()
            self.zero_point = _CENTERED_ZERO_POINT
            levels, self.weight_scales = _quantize_weight(weight / self.input_gains)
            self.bias = bias + weight @ self.input_mean
        else:
            self.zero_point = _BOUNDED_ZERO_POINT
            levels, self.weight_scales = _quantize_weight(weight)
            mean_rounding_error = self.weight_scales * (levels @ self.input_mean) - weight @ self.input_mean
            self.bias = bias - mean_rounding_error
        self.packed_weight = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
        self.weight_zero_points = torch.zeros(len(weight), dtype=torch.int64)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        """Map float32 `inputs` (rows, in_features), which are overwritten, to float32 (rows, out_features)."""
        if self.min_input is None:
            inputs.sub_(self.input_mean).mul_(self.input_gains)
            min_scales = (inputs.amin(1, keepdim=True) / -self.zero_point).clamp_(min=_MIN_MAGNITUDE)
        else:
            min_scales = torch.tensor(self.min_input / -self.zero_point)
        scales = torch.maximum(inputs.amax(1, keepdim=True) / (_UINT8_MAX - self.zero_point), min_scales)
        levels = inputs.mul_(scales.reciprocal()).add_(self.zero_point + 0.5)  # the cast then rounds to nearest
        products = torch.ops.onednn.qlinear_pointwise(
            torch.from_numpy(levels.numpy().astype(np.uint8)),  # four times as fast as `Tensor.to`
            x_scale=1.0,
            x_zero_point=self.zero_point,
            qw=self.packed_weight,
            w_scale=self.weight_scales,
            w_zero_point=self.weight_zero_points,
            bias=None,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=torch.float32,
            post_op_name="none",
            post_op_args=[],
            post_op_algorithm="",
        )
        return torch.addcmul(self.bias, products, scales, out=products)


def _quantize_weight(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return integer levels of the shape of `weight`, and the value (out_features,) of one level in each row.

    AVX2 adds the products of two adjacent weights in a saturating int16, so the sum of their levels is limited too.
    """
    pair_sums = weight[:, 0::2] + weight[:, 1::2]
    magnitudes = torch.maximum(weight.abs().amax(1), pair_sums.abs_().amax(1))
    scales = magnitudes.clamp_(min=_MIN_MAGNITUDE) / _INT8_MAX
    return (weight / scales[:, None]).round_(), scales
