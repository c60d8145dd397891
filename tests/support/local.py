"""An engine's core in the test's own process, on the device that the tests run on."""

from checks.local import LocalEngine, ids, values
from tests.support.device import device_settings

__all__ = ["Local", "ids", "values"]


class Local(LocalEngine):
    def __init__(self, path, **settings):
        super().__init__(path, **device_settings(path, settings.get("kernels")) | settings)
