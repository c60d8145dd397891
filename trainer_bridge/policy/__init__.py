"""The trainer's forward pass: the sampler's values, with the gradients of the user's model."""
