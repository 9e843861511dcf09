"""Generative adversarial networks: `pggan`, `dcgan` and `cyclegan`. The discriminator is called the critic."""
