"""What a trainer's update calls carry: a bucket of tensors, and options for the switch."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta, Struct

from rollout.protocol.commands import Switched
from rollout.protocol.messages import InFlight
from rollout.protocol.weight_commands import Broadcast, Files, Scramble, SharedBucket

Label = Annotated[str, Meta(min_length=1, max_length=256)]
Source = Files | Broadcast | SharedBucket | Scramble


class UpdateOptions(Struct, frozen=True, kw_only=True):
    weight_version: Label | None = None
    in_flight: InFlight = "abort"
    partial: bool = False
    checksum: str | None = None
    default_lora: Label | None = None  # a loaded adapter, for the requests that name none


class UpdatePolicy(UpdateOptions, frozen=True, kw_only=True):
    """The options, and what SGLang's routes add to them."""

    frozen: Literal["recompute", "keep"] | None = None  # what `wait` does with paused requests
    interrupted_as: Literal["abort", "length"] = "abort"


@dataclass
class BucketCall:
    """One update call. The route fills it in as it reads the call, the source first."""

    group: str | None = None
    source: Source | None = None
    model_path: str | None = None
    policy: UpdatePolicy = field(default_factory=UpdatePolicy)
    switched: Switched | None = None  # the result, unless the bucket was only staged
    missing: list[str] = field(default_factory=list)  # tensors that a gathering update lacks
