"""Neural network building blocks and diffusion samplers that several generators share."""
