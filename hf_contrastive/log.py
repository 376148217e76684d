"""The `hf_contrastive` logger and progress bars."""

import logging
import os
import sys

from tqdm.auto import tqdm


class _FallbackHandler(logging.Handler):
    """Writes to standard error on the main process, unless the application has configured the root logger."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and is_main_process():
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def create_progress_bar(description: str, total: int | None, unit: str, delay: float = 2) -> tqdm:
    """Return a progress bar that appears after `delay` seconds, on the main process only."""
    disabled = not (is_main_process() and logger.isEnabledFor(logging.INFO))
    return tqdm(desc=description, total=total, unit=f" {unit}", delay=delay, disable=disabled)


logger = logging.getLogger("hf_contrastive")
logger.addHandler(_FallbackHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
