"""Loading a model, splitting it at a cut, and computing the activations of candidate tokens."""
