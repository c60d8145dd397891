"""The torch profiler around steps of the step loop."""

import os
from collections.abc import Callable
from typing import Any

import torch

from rollout.errors import InvalidInput
from rollout.protocol.commands import StartProfile


class Profiler:
    def __init__(self, replica: int) -> None:
        self._replica = replica
        self._running: Any = None
        self._path, self._steps_left = "", 0

    def start(self, command: StartProfile) -> None:
        if self._running:
            raise InvalidInput("a profile is being taken: call /stop_profile first")
        self._path = f"{command.stem}-replica{self._replica}.trace.json"
        self._steps_left = command.steps
        self._running = torch.profiler.profile(
            with_stack=command.with_stack, record_shapes=command.record_shapes
        )
        self._running.start()

    def stop(self) -> None:
        if not self._running:
            raise InvalidInput("no profile is being taken")
        profile = self._running
        self._running = None
        profile.stop()
        try:
            profile.export_chrome_trace(f"{self._path}.part")
            os.replace(f"{self._path}.part", self._path)
        except (OSError, RuntimeError) as error:
            raise InvalidInput(f"cannot write {self._path}: {error}") from None

    def around(self, step: Callable[[], None]) -> bool:
        """Run a step, and say whether the profile now has all that it asked for."""
        if not self._running:
            step()
            return False
        with torch.profiler.record_function("rollout.step"):
            step()
        self._steps_left -= 1
        return self._steps_left == 0
