"""GAN objectives: the losses that the critic and the generator minimize."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional as F

type Critic = Callable[[torch.Tensor], torch.Tensor]  # images -> scores, higher for real images
type ScoreLoss = Callable[[torch.Tensor], torch.Tensor]  # scores -> elementwise losses

_GRADIENT_PENALTY_WEIGHT = 10
_DRIFT_WEIGHT = 0.001  # keeps scores near zero (Karras et al., 2018, appendix A.1)


@dataclass(frozen=True)
class Objective:
    """A GAN objective, defined by the loss of a critic score under the targets "real" and "fake"."""

    real_loss: ScoreLoss
    fake_loss: ScoreLoss
    use_gradient_penalty: bool = False

    def compute_critic_loss(
        self, critic: Critic, real: torch.Tensor, fake: torch.Tensor, interpolation_weights: torch.Tensor
    ) -> torch.Tensor:
        """Return the critic's loss on images (n, 3, h, w).

        `interpolation_weights` (n) in 0..1 select the point between each real and fake image at which the gradient
        penalty is evaluated.
        """
        real_scores = critic(real).float()
        loss = self.real_loss(real_scores).mean() + self.fake_loss(critic(fake.detach()).float()).mean()
        if not self.use_gradient_penalty:
            return loss
        interpolated = real.lerp(fake.detach(), interpolation_weights.view(-1, 1, 1, 1))
        penalty = compute_gradient_penalty(critic, interpolated)
        return loss + _GRADIENT_PENALTY_WEIGHT * penalty + _DRIFT_WEIGHT * real_scores.square().mean()

    def compute_generator_loss(self, critic: Critic, fake: torch.Tensor) -> torch.Tensor:
        return self.real_loss(critic(fake).float()).mean()


OBJECTIVES = {
    # Goodfellow et al. (2014), in the non-saturating form
    "minimax": Objective(real_loss=lambda scores: F.softplus(-scores), fake_loss=F.softplus),
    # Mao et al. (2017)
    "least-squares": Objective(real_loss=lambda scores: (scores - 1).square(), fake_loss=torch.square),
    # WGAN-GP, Gulrajani et al. (2017)
    "wasserstein": Objective(real_loss=torch.neg, fake_loss=torch.positive, use_gradient_penalty=True),
}


def compute_gradient_penalty(critic: Critic, images: torch.Tensor) -> torch.Tensor:
    """Return the mean squared difference between 1 and the norm of the critic's gradient at `images`."""
    images = images.detach().requires_grad_()
    scores = critic(images).float().reshape(len(images), -1).mean(1)
    (gradients,) = torch.autograd.grad(scores.sum(), images, create_graph=True)
    return (gradients.flatten(1).norm(dim=1) - 1).square().mean()
