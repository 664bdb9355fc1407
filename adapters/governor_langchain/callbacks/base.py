"""What Governor's callback handlers share."""

import logging
import warnings
from collections.abc import Mapping

from langchain_core.callbacks import BaseCallbackHandler

from governor.adapter import Runtime, Scope


class GovernorHandler(BaseCallbackHandler):
    raise_error = True
    run_inline = True
    scopes: Mapping[Runtime, Scope] = {}
    """For a thread that was given the config, but not the context."""


def _is_not_a_refusal(record: logging.LogRecord) -> bool:
    """LangChain logs an exception from a handler as that handler's bug. From ours it is a refusal."""
    ours = [(each.__name__,) for each in GovernorHandler.__subclasses__()]
    return not (isinstance(record.args, tuple) and record.args[:1] in ours)


logging.getLogger("langchain_core.callbacks.manager").addFilter(_is_not_a_refusal)
# After a refusal, LangChain also never awaits its calls to the other handlers.
warnings.filterwarnings("ignore", "coroutine 'ahandle_event' was never awaited", RuntimeWarning)
