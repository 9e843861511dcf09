"""The default generator, in two stages.

The scene model is a small diffusion model of the *scene*: the image at one eighth of its resolution. The renderer is a
super-resolution GAN that upsamples the scene in one forward pass.
"""
