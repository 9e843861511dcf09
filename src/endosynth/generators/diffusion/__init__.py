"""Pixel-space diffusion: Imagen, Elucidated Imagen, DALL-E 2, CLIP guidance and Polyp-DDPM."""
