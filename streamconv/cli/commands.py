"""From a command line to a verb of the API, and from its result or error to an exit status."""

import logging
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, redirect_stdout, suppress
from typing import Any

import msgspec

from streamconv.cli import arguments, terminal
from streamconv.errors import RefusedError, StreamconvError

PUBLISHING = ("convert", "run")
WITH_PROGRESS = (*PUBLISHING, "verify", "diff")


class Stopped(KeyboardInterrupt):
    pass


def execute(argv: Sequence[str]) -> int:
    options = vars(arguments.parser(argv).parse_args(argv))
    verb, as_json = options.pop("verb"), options.pop("json", False)
    log = logging.getLogger("streamconv")
    log.handlers, log.propagate = [_Messages()], False
    log.setLevel(logging.INFO)
    try:
        from streamconv import api
        from streamconv.cli import reports

        with ExitStack() as stack:
            stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints cluster messages to stdout
            if verb in WITH_PROGRESS:
                options["progress"] = stack.enter_context(terminal.progress())
            result = getattr(api, verb)(**options)
    except StreamconvError as error:
        status = "refused" if isinstance(error, RefusedError) else "failed"
        return _report_error(status, error.problems, error.exit_status, as_json)
    except Stopped as stopped:
        cause = f"Stopped by {signal.Signals(stopped.args[0]).name}. The same command resumes from here."
        return _report_error("stopped", [cause], 128 + stopped.args[0], as_json)
    with suppress(OSError) if verb in PUBLISHING else nullcontext():  # status 1 would say that nothing is published
        terminal.show(getattr(reports, verb)(result), sys.stderr if as_json else sys.stdout)
        if as_json:
            _print_json({"formats": result} if verb == "formats" else result)
    return 0 if getattr(result, "ok", True) and getattr(result, "same", True) else 1


def _report_error(status: str, problems: Sequence[str], exit_status: int, as_json: bool) -> int:
    several = [f"error: {len(problems)} problems", *(f"  {problem}" for problem in problems)]
    terminal.show(several if len(problems) > 1 else [f"error: {problem}" for problem in problems], sys.stderr)
    if as_json:
        _print_json({"status": status, "problems": problems})
    return exit_status


def _print_json(document: Any) -> None:
    import json

    text = json.dumps(msgspec.to_builtins(document))
    # JSON has no infinity, and parsers read this number as one. Strings are matched only to be passed over.
    print(re.sub(r'("(?:[^"\\]++|\\.)*")|Infinity', lambda found: found[1] or "1e999", text), flush=True)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # a log on a full disk must not stop a job between two steps
            terminal.show([label + record.getMessage()], sys.stderr)
