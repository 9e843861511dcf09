"""A trained predictor for use outside endosynth: as one `nn.Module`, and as ONNX."""
