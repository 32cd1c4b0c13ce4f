"""Drafters for speculative decoding. state.Drafter is their protocol."""
