"""An engine's core in the test's own process, on the device that the tests run on."""

from checks.local import LocalEngine, ids, values
from rollout.protocol.commands import Switch
from tests.support.device import DEVICE_SETTINGS

__all__ = ["Local", "ids", "stage", "update", "values"]


class Local(LocalEngine):
    def __init__(self, path, **settings):
        super().__init__(path, **DEVICE_SETTINGS | settings)


def stage(local, weights):
    local.staging.open(1)
    with local.staging.bucket(1) as put:
        for name, tensor in weights.items():
            put(name, tensor)


def update(local, weights, in_flight="recompute"):
    stage(local, weights)
    return local.core.switch(Switch("b", in_flight))
