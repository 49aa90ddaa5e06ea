"""The command in a forked process, with faults that strike at its nth write to a folder of the store.

On a disk an audit hook sees each write, and on S3 a proxy does. The product knows of neither.
"""

import errno
import fcntl
import os
import resource
import signal
import socket
import sys
import threading
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from s3fs import S3FileSystem

from benchmarks.servers.processes import LOOPBACK
from benchmarks.servers.seaweed import Proxy, _Forward
from hs_assets.cli.main import main

KILL, FULL, FAILED, CUT = "SIGKILL", "full disk", "failed write", "cut-off write"
TWIN, GC = "two runs at once", "gc during a run"
PAUSE = "pause"  # the process stops, so that its parent can do something at that very point
DAGSTER = "dagster"  # stands for a folder, and each connection to its database for a write
CRASHED = 70
PATIENCE = 300


@dataclass(frozen=True)
class Strike:
    kind: str
    folder: str  # at the top of the store, or "" for any
    nth: int = 0
    chance: float = 0.0  # in [0, 1): picks a delay, a size or a variant


class Command:
    """After `wait`: `status`, `output`, the `writes` to the store in order, and the strikes that have `fired`."""

    def __init__(self, arguments, strikes=(), home=None, s3=None):
        (self._output, output), (self._log, log) = _pipe(), _pipe()
        sys.stdout.flush()
        # fsspec empties its cache in a child, which would then close the connections of its parent.
        self._inherited = list(S3FileSystem._cache.values())
        self.arguments, self.strikes, self.pid = arguments, strikes, os.fork()
        if self.pid:
            os.close(output)
            os.close(log)
            return
        status = CRASHED
        try:
            signal.alarm(PATIENCE)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.environ |= {"HS_ASSETS_HOME": str(home)} if home else {}
            (_watch_s3 if s3 else _watch_disk)(tap := _Tap(strikes, log), s3)
            sys.addaudithook(lambda event, given: event == "sqlite3.connect" and given[0] and tap.write(DAGSTER, False))
            sys.argv = ["hs-assets", *arguments]
            main()
        except SystemExit as ended:
            status = ended.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)

    def wait(self, paused=None):
        """`paused` is called while it is stopped, and may resume it early."""
        while os.WIFSTOPPED(status := os.waitpid(self.pid, os.WUNTRACED)[1]):
            try:
                paused(self)
            except BaseException:
                os.kill(self.pid, signal.SIGKILL)
                raise
            self.resume()
        self.status = os.waitstatus_to_exitcode(status)
        self.output, lines = _drain(self._output), _drain(self._log).splitlines()
        self.fired = [self.strikes[int(line[1:])] for line in dict.fromkeys(lines) if line.startswith("!")]
        self.writes = [line for line in lines if not line.startswith("!")]
        return self

    @property
    def struck(self):
        """The faults that it suffered."""
        return [strike for strike in self.fired if strike.kind != PAUSE]

    def assert_ended_cleanly(self):
        assert self.status in (0, 1, -signal.SIGKILL) and "Traceback" not in self.output, self.output

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)


def _pipe():
    """Not a file, which a full disk would stop."""
    ends = os.pipe()
    fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, 1 << 20)
    return ends


def _drain(end):
    os.set_blocking(end, False)
    with open(end, "rb") as stream:
        return (stream.read() or b"").decode(errors="replace")


class _Tap:
    def __init__(self, strikes, log):
        self._strikes, self._waiting = list(strikes), list(strikes)
        self._log, self._counts, self._lock = log, Counter(), threading.Lock()

    def write(self, path, has_bytes):
        """Returns the strike that this write is to suffer, if any. The caller says when it has, by `record`."""
        if (folder := path.split("/")[0]) == "leases":
            return None
        with self._lock:
            os.write(self._log, f"{path}\n".encode())
            self._counts.update([folder, ""])
            for strike in list(self._waiting):
                due = strike.folder in (folder, "") and self._counts[strike.folder] > strike.nth
                if not due or (strike.kind in (CUT, FULL) and not has_bytes):
                    continue
                self._waiting.remove(strike)
                if strike.kind == KILL and strike.chance > 0.5:  # between writes, up to 50 ms later
                    threading.Timer((strike.chance - 0.5) / 10, self._signal, [strike, signal.SIGKILL]).start()
                elif strike.kind in (KILL, PAUSE):
                    self._signal(strike, signal.SIGKILL if strike.kind == KILL else signal.SIGSTOP)
                else:
                    return strike
        return None

    def record(self, strike):
        os.write(self._log, f"!{self._strikes.index(strike)}\n".encode())

    def _signal(self, strike, sent):
        self.record(strike)
        os.kill(os.getpid(), sent)


def _watch_disk(tap, _):
    root, per_thread, filled = os.environ["HS_ASSETS_STORE"] + "/", threading.local(), []
    # The kernel sends this for each write that the limit below refuses.
    signal.signal(signal.SIGXFSZ, lambda *_: [tap.record(strike) for strike in filled])

    def hook(event, arguments):
        if event not in ("open", "os.link", "os.rename", "os.remove"):
            return
        if (cut := vars(per_thread).get("cut")) and os.path.exists(cut) and os.path.getsize(cut):
            del per_thread.cut  # the disk has said that all was written
            os.truncate(cut, os.path.getsize(cut) // 2)
            tap.record(per_thread.strike)
        path = str(arguments[1] if event in ("os.link", "os.rename") else arguments[0])
        if not path.startswith(root) or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        if not (strike := tap.write(path.removeprefix(root) + " -" * (event == "os.remove"), event == "open")):
            return
        if strike.kind == FAILED:
            tap.record(strike)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if strike.kind == FULL:  # the kernel ends every later file here, Dagster's too
            filled.append(strike)
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(strike.chance * 200),) * 2)
        else:
            per_thread.cut, per_thread.strike = path, strike

    sys.addaudithook(hook)


def _watch_s3(tap, s3):
    root, full = "/" + os.environ["HS_ASSETS_STORE"].removeprefix("s3://") + "/", threading.Event()

    class Faulty(_Forward):
        def write(self):
            size, path = int(self.headers.get("Content-Length", 0)), unquote(urlsplit(self.path).path)
            strike = tap.write(path.removeprefix(root) + " -" * (self.command != "PUT"), size > 1)
            if strike:
                tap.record(strike)
            if strike and strike.kind == FULL:
                full.set()
            if not strike and not (size and full.is_set()):
                return self.forward()
            self.close_connection = True
            if strike and strike.kind == FAILED and strike.chance > 0.5:  # it is stored, and the reply is lost
                with open(os.devnull, "wb") as self.wfile:
                    self.forward()
                self.wfile = open(os.devnull, "wb")  # noqa: SIM115
                return None
            body = self.rfile.read(size)
            if not strike or strike.kind != CUT:
                return self.send_error(507 if full.is_set() else 403)
            head = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
            with suppress(OSError), socket.create_connection((LOOPBACK, s3.upstream)) as upstream:
                upstream.sendall(f"{self.requestline}\r\n{head}\r\n".encode() + body[: size // 2])
            return None

        do_DELETE = do_POST = do_PUT = write

    proxy = Proxy(s3.upstream, s3.fs)
    proxy.RequestHandlerClass = Faulty
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    os.environ |= proxy.settings
