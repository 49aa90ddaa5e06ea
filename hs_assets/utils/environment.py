"""Changes to environment variables that last for one `with` block."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

# Makes torch.distributed listen on the loopback interface only.
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


@contextmanager
def environment(values: Mapping[str, str], also_restore: Iterable[str] = ()) -> Iterator[None]:
    """Set these variables, and afterwards put them and those in `also_restore` back as they were."""
    before = {name: os.environ.get(name) for name in (*values, *also_restore)}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def environment_defaults(defaults: Mapping[str, str]) -> AbstractContextManager[None]:
    """Set those of the variables that the user has not set, and unset them afterwards."""
    return environment({name: value for name, value in defaults.items() if name not in os.environ})
