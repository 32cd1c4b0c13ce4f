"""The HTTP server. `run` starts it, and each API has a module or package that uses `serving`."""
