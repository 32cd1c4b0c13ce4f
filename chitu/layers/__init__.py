"""The layers that model families are made of. Each declares its weights and its cached state."""
