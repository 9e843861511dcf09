"""Stable Diffusion checkpoints, fine-tuned with diffusers and peft: `stable-diffusion` and `dreambooth-lora`."""
