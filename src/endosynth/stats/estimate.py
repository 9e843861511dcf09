"""The result type of all interval estimators. This module does not import NumPy or SciPy."""

from endosynth.schema import FrozenModel


class Estimate(FrozenModel):
    """A point estimate with the limits of its 95% confidence interval."""

    value: float
    low: float
    high: float
