"""An engine's core in the test's own process, on the device that the tests run on."""

from checks.local import LocalEngine, ids, values
from tests.support.device import DEVICE_SETTINGS

__all__ = ["Local", "ids", "values"]


class Local(LocalEngine):
    def __init__(self, path, **settings):
        super().__init__(path, **DEVICE_SETTINGS | settings)
