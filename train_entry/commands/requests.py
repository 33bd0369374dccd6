"""The main function of the `podtrain` command, and of the processes that it starts with a request."""

import json
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from train_entry.console import discard_stdout, log, log_to_stderr, printable
from train_entry.errors import PodtrainError, exit_on_sigterm


def serve_request(serve: Callable[[dict[str, Any]], None]) -> NoReturn:
    """Calls `serve` with the JSON request in the first argument, as `run_main` does."""
    run_main(lambda: serve(json.loads(sys.argv[1])))


def run_main(main: Callable[[], object]) -> NoReturn:
    """Calls a program's main function, and exits with the message and the code of any error."""
    log_to_stderr()
    exit_on_sigterm()
    try:
        main()
        sys.stdout.flush()
    except PodtrainError as error:
        log.error("%s", error)
        sys.exit(error.exit_code)
    except BrokenPipeError:
        discard_stdout()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception:  # its message may quote a row of the data
        sys.stderr.write(printable(traceback.format_exc()))
        sys.exit(1)
    sys.exit(0)
