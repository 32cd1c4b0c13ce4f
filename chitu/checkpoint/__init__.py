"""What a model is stored as. It needs no torch."""
