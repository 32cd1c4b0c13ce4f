"""Starts and watches an engine, admits requests to it, and turns its outputs into events."""
