"""An object that lives in a separate Python process. That process runs this module.

multiprocessing is not used, because its children would run the user's script again.
"""

import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from hs_assets.utils.errors import UserError, first_line
from hs_assets.utils.garbage_collection import collect_less_often


class Isolated:
    """A handle on an object in another process, which ends when the handle is closed or dropped."""

    def __init__(self, build: Callable[..., Any], *arguments: Any, sees_gpus: bool = False) -> None:
        """Start the process, and wait until `build(*arguments)` has made the object there."""
        self._pipe, child_pipe = Pipe()
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        if not sees_gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ""
        with child_pipe:
            process = subprocess.Popen(
                [sys.executable, "-P", "-W", "ignore", "-m", __name__, str(child_pipe.fileno())],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[child_pipe.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent. The child ends when the pipe closes
            )
        self.close = weakref.finalize(self, _stop, process, self._pipe)
        self.call(build, *arguments)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(the object, *arguments)`. An error in it is raised as a UserError or a RuntimeError."""
        try:
            self._pipe.send_bytes(pickle.dumps((function, arguments)))
            problem, result = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            raise ProcessLost(
                "A child process ended unexpectedly, so its work was not committed. "
                "Run again to resume. If the host ran out of memory, raise cluster.memory."
            ) from None
        if problem:
            raise problem
        return result


class ProcessLost(UserError):
    """The process that held the object was killed."""


def _stop(process: subprocess.Popen[bytes], pipe: Connection) -> None:
    process.kill()
    process.wait()
    pipe.close()


def _serve(pipe: Connection) -> None:
    """Build the object from the first message, and answer each later one with its call's result."""
    built = None
    while True:
        function, arguments = pickle.loads(pipe.recv_bytes())
        reply: tuple[Exception | None, Any]
        try:
            if built is None:
                built = function(*arguments)
                reply = None, None
            else:
                reply = None, function(built, *arguments)
        except UserError as error:
            reply = UserError(str(error)), None
        except Exception as error:  # a model's code may fail in any way
            reply = RuntimeError(first_line(error)), None
        pipe.send_bytes(pickle.dumps(reply))


if __name__ == "__main__":
    collect_less_often()
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit()  # the parent has gone
