"""The inputs that control a generated image: label maps, class labels and prompts."""
