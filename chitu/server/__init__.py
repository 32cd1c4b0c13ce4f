"""The HTTP server: one module or package for each API dialect, on one client."""
