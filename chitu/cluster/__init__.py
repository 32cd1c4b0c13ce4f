"""Workers behind a router, and the ways of launching them."""
