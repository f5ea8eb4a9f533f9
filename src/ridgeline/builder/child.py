"""What the scripts that `survey` runs have in common."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import settings
from ..errors import RidgelineError
from .survey import FAILURE


@contextmanager
def reporting(subject: object, sources: Path | None = None) -> Iterator[None]:
    """Leaves the parent one message, with the last line that ran under `sources`."""
    try:
        yield
    except (Exception, SystemExit) as error:  # the code is not ours, and may raise anything
        if isinstance(error, SystemExit) and not error.code:
            return
        frames = traceback.extract_tb(error.__traceback__)
        places = [
            f"{frame.filename}, line {frame.lineno}"
            for frame in frames
            if sources and Path(frame.filename).is_relative_to(sources)
            if "site-packages" not in frame.filename
        ]
        kind = "" if isinstance(error, RidgelineError) else f"{type(error).__name__}: "
        folder = settings.recording()
        assert folder
        (folder / FAILURE).write_text(f"{places[-1] if places else subject}: {kind}{error}")
        sys.exit(1)
