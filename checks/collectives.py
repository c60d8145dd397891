"""A backend for ranks on the meta device, whose collectives have nothing to move."""

from types import SimpleNamespace


class NoPeers:
    def __getattr__(self, name):
        return lambda *arguments: SimpleNamespace(wait=lambda: None)
