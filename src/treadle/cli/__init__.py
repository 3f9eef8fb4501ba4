"""The `treadle` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import errno
import os
import sys
from importlib import metadata

from cyclopts import App, Parameter

from treadle.cli import checking, files, policies, queue_service, replaying, reporting, serving, training
from treadle.errors import TreadleError
from treadle.terminal import say, showing_log

INTERRUPTED = 130

app = App(
    name="treadle",
    help="Reinforcement learning for language models.",
    version=lambda: metadata.version("treadle"),
    default_parameter=Parameter(negative=()),
    help_format="markdown",
    suppress_keyboard_interrupt=False,
)
app.command(training.train)
app.command(training.dispatch)
app.command(queue_service.queue)
app.command(training.settings)
app.command(checking.doctor)
app.command(serving.serve)
app.command(serving.issue_key)
app.command(serving.revoke_key)
app.command(files.data)
app.command(files.score)
app.command(files.rollouts)
app.command(reporting.report)
app.command(reporting.watch)
app.command(replaying.replay)
app.command(policies.export)
app.command(policies.evaluate, name="eval")
app.command(policies.sample)


def main(arguments: list[str] | None = None) -> None:
    try:
        with showing_log():
            app(arguments, result_action="return_value")
            sys.stdout.flush()
    except TreadleError as error:
        _fail(str(error))
    except KeyboardInterrupt:
        sys.stdout.flush()
        os._exit(INTERRUPTED)  # All is saved and closed by now. An orderly exit would wait for a model that is loading.
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        _fail(f"{error}. Free some space and run the same command again." if full else str(error))


def _fail(message: str) -> None:
    say(f"Error: {message}", "bold red")
    sys.exit(1)
