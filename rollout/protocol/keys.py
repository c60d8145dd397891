"""API keys. They are kept apart from the settings, which are reported, logged and passed on."""

import os
from collections.abc import Mapping
from typing import Annotated, Self

from msgspec import Struct

from rollout.errors import InvalidInput
from rollout.protocol.settings import described

VARIABLES = {"api_key": "ROLLOUT_API_KEY", "admin_api_key": "ROLLOUT_ADMIN_API_KEY"}


class Keys(Struct, frozen=True, kw_only=True):
    api_key: Annotated[
        str | None, described("for generation and information; default: $ROLLOUT_API_KEY")
    ] = None
    admin_api_key: Annotated[
        str | None, described("also for control and weights; default: $ROLLOUT_ADMIN_API_KEY")
    ] = None

    def __repr__(self) -> str:
        return "Keys(...)"

    def for_a_client(self) -> str | None:
        """A key that is given wins, so that the environment's never goes to another server."""
        keys = self._checked({}) if self != Keys() else self.or_from_environment()
        return keys.strongest

    def or_from_environment(self) -> Self:
        return self._checked(os.environ)

    def _checked(self, environment: Mapping[str, str]) -> Self:
        found = {}
        for name, variable in VARIABLES.items():
            given = getattr(self, name)
            key = found[name] = environment.get(variable) if given is None else given
            # An empty key is a shell variable that was not set. It must not leave a server open.
            if key is not None and not (key and all("!" <= each <= "~" for each in key)):
                source = variable if given is None else name
                raise InvalidInput(
                    f"{source} must be printable ASCII without spaces, and not empty"
                )
        return type(self)(**found)

    @property
    def strongest(self) -> str | None:
        return self.admin_api_key or self.api_key
