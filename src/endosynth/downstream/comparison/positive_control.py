"""The positive control: the score that is lost with half of the real frames, at the same number of steps.

If that loss is not detectable, the comparison is limited by something other than data, such as its steps or its test
set, and cannot be expected to show a gain from generated images. Otherwise the loss converts a gain to real frames.
"""

from endosynth.downstream.comparison.results import PositiveControl
from endosynth.stats.estimate import Estimate
from endosynth.stats.jackknife import MIN_SEED_COUNT

MAX_DOUBLINGS = 3  # learning curves flatten, so a log-linear one is not extrapolated further


def evaluate_positive_control(
    halving_cost: Estimate, gain: Estimate | None, real_frame_count: int, seed_count: int
) -> PositiveControl:
    """`gain` is that of the generated images, or None if there were none."""
    is_sensitive = halving_cost.low > 0 and seed_count >= MIN_SEED_COUNT
    equivalent_frames = None
    if is_sensitive and gain:
        equivalent_frames = _convert_gain_to_frames(gain, halving_cost, real_frame_count)
    return PositiveControl(halving_cost=halving_cost, is_sensitive=is_sensitive, equivalent_frames=equivalent_frames)


def _convert_gain_to_frames(gain: Estimate, halving_cost: Estimate, real_frame_count: int) -> Estimate:
    """Assume that each doubling of the frames adds `halving_cost`. The limits combine the limits of both intervals."""

    def count_added_frames(gain_value: float, cost: float) -> float:
        return real_frame_count * (2 ** min(gain_value / cost, MAX_DOUBLINGS) - 1)

    costs = (halving_cost.low, halving_cost.high)
    return Estimate(
        value=count_added_frames(gain.value, halving_cost.value),
        low=min(count_added_frames(gain.low, cost) for cost in costs),
        high=max(count_added_frames(gain.high, cost) for cost in costs),
    )
