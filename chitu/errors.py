"""Errors that are the user's to fix. Entry points print them without a traceback."""


class ChituError(Exception):
    """Its message names the cause and, where there is one, what would work."""


class PeerLostError(ChituError):
    """A collective failed, usually because another rank died. The heartbeat reports which."""
