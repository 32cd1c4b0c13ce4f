"""From a checkpoint's tensors to the matrices and vectors that a model computes with."""
