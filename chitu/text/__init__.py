"""Text in and out: conversations become tokens, and tokens become events."""
