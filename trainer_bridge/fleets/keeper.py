"""Keep one server running at one address."""

import argparse
import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections import deque

from msgspec.structs import replace

from rollout.errors import InvalidInput
from rollout.protocol.keys import VARIABLES, Keys
from rollout.runtime.threads import end_with_parent

RESTART_SECONDS = 1.0
STOP_SECONDS = 10.0
LAST_LINES = 5


def free_port(host: str) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as probe:
        return probe.getsockname()[1]


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def fleet_keys(flags: list[str]) -> tuple[list[str], Keys]:
    """The servers' flags without any key, and their keys: the given ones, or else a new one.

    Servers get keys through their environment, since any user of a host can read a command line.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag in ("--api-key", "--admin-api-key"):
        parser.add_argument(flag)
    try:
        given, others = parser.parse_known_args(flags)
    except argparse.ArgumentError as error:
        raise InvalidInput(str(error)) from None
    keys = Keys(**vars(given)).or_from_environment()
    return others, replace(
        keys, api_key=keys.api_key or keys.admin_api_key or secrets.token_hex(16)
    )


def key_variables(keys: Keys) -> dict[str, str]:
    return {variable: key for name, variable in VARIABLES.items() if (key := getattr(keys, name))}


class Keeper:
    """The server ends with this process, however that ends."""

    def __init__(
        self,
        flags: list[str],
        variables: dict[str, str],
        host: str,
        port: int,
        python: str | None = None,
    ) -> None:
        self._environment = os.environ | variables
        self._command = [python or sys.executable, "-m", "rollout", "serve", *flags]
        self._command += ["--host", host, "--port", str(port)]
        self._first_start = threading.Event()
        self._failure: str | None = None
        self._is_closed = threading.Event()
        self._starting = threading.Lock()
        self._server: subprocess.Popen[str] | None = None
        self._thread = threading.Thread(target=self._keep, daemon=True)
        self._thread.start()

    def _keep(self) -> None:
        while not self._failure:
            with self._starting:
                if self._is_closed.is_set():
                    return
                self._server = server = subprocess.Popen(
                    self._command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
                    errors="replace", preexec_fn=end_with_parent, env=self._environment,
                    start_new_session=True,  # Ctrl-C is the trainer's to handle
                )  # fmt: skip
            last = deque[str](maxlen=LAST_LINES)
            with server:
                for line in server.stdout or ():
                    with contextlib.suppress(OSError, ValueError):  # our stdout may be closed
                        print(line, end="", flush=True)
                    last.append(line)
                    if line.startswith("Serving "):
                        self._first_start.set()
            if not self._first_start.is_set():
                self._failure = (
                    "".join(last).strip() or f"it exited with status {server.returncode}"
                )
                self._first_start.set()
            self._is_closed.wait(RESTART_SECONDS)

    def await_start(self, timeout: float | None = None) -> str | None:
        """Why the server did not start, if it did not."""
        if not self._first_start.wait(timeout):
            return "it was not ready within the timeout"
        return self._failure

    def close(self) -> None:
        with self._starting:
            self._is_closed.set()
        if self._server:
            self._server.send_signal(signal.SIGINT)  # unlike SIGTERM, it waits for no request
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._server.wait(STOP_SECONDS)
            self._server.kill()
        self._thread.join(STOP_SECONDS)
