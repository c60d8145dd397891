"""An adapter stays on the engine from when a call chooses it until that call is submitted."""

import asyncio
from types import SimpleNamespace

from rollout.checkpoint.peft import PeftConfig
from rollout.frontend.adapters import AdapterRegistry
from rollout.protocol.commands import DropAdapter
from rollout.protocol.weight_commands import Files


def test_a_reserved_adapter_is_neither_evicted_nor_dropped():
    async def story():
        sent = []
        engine = SimpleNamespace(send=sent.append, call=lambda _: asyncio.sleep(0))
        adapters = AdapterRegistry(engine, SimpleNamespace(adapters=set), most=2)

        async def load(name):
            options = {"pinned": False, "weight_version": None, "checksum": None}
            adapters.put(name, await adapters.load(name, Files([]), PeftConfig(), **options), None)

        await load("chosen")
        with adapters.reserve({"chosen"}) as refs:
            for name in "abc":
                await load(name)
            assert adapters.names == ["chosen", "b", "c"]
            adapters.put("chosen", None, None)
            assert DropAdapter(refs["chosen"].key) not in sent
        await load("d")
        assert DropAdapter(refs["chosen"].key) in sent

    asyncio.run(story())
