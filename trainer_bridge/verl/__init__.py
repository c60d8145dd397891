"""`actor_rollout_ref.rollout.name=rollout` in verl, which imports this through an entry point.

    verl's driver        each replica's node          each of verl's workers
    VerlReplica ------>  VerlServer                   VerlAdapter
                         keeps and asks a server      pushes to, pauses and releases all servers

verl hides a plug-in's import errors, so the classes are imported only when a run asks for them.
"""

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry


def _replica_class() -> type:
    from trainer_bridge.verl.replica import VerlReplica

    return VerlReplica


RolloutReplicaRegistry.register("rollout", _replica_class)
_ROLLOUT_REGISTRY["rollout", "async"] = "trainer_bridge.verl.adapter.VerlAdapter"
