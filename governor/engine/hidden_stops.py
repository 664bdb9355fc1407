"""Tells whether a stop has reached the application. A framework may swallow or wrap whatever its tool raises."""

import functools
import sysconfig
from collections.abc import Sequence
from pathlib import PurePath
from types import FrameType

from governor.errors import RunStopped
from governor.failures.error_details import wrapped_by_library


def hidden_stop(
    raised: Sequence[RunStopped], error: BaseException | None, block: FrameType
) -> RunStopped | None:
    """The stop to raise from a `gov.run()` block, which the frame `block` is leaving with `error`."""
    for inner in wrapped_by_library(error) if error is not None else ():
        if type(inner) is RunStopped:
            return inner
    if not raised or isinstance(error, RunStopped) or not isinstance(error, Exception | None):
        return None
    if any(_reached_application(each, block) for each in raised):
        return None
    return None if error is None and raised[0].failure.action == "finish" else raised[0]


def _reached_application(stop: RunStopped, block: FrameType) -> bool:
    """A traceback begins at the frame that caught its error."""
    if stop.__traceback__ is None:
        return False
    catcher = stop.__traceback__.tb_frame
    if _package(catcher) == _package(block):
        return True
    return _package(catcher) != "governor" and not _is_installed(catcher.f_code.co_filename)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@functools.lru_cache(maxsize=256)
def _is_installed(file: str) -> bool:
    path = PurePath(file)
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_packages or path.is_relative_to(sysconfig.get_path("stdlib"))
