"""One log format for every process."""

import logging


def setup_logging(process: str, level: str = "info") -> None:
    """Send chitu's records to standard error, unless the host program has set logging up."""
    logger = logging.getLogger("chitu")
    if logger.hasHandlers():
        return
    handler = logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter(f"%(asctime)s %(levelname)s {process}: %(message)s", "%H:%M:%S")
    )
    logger.addHandler(handler)
    logger.setLevel(level.upper())
