"""The plan of several models on one machine, as plain data. The process that holds it never imports JAX."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxinfer.errors import DoesNotFitError
from jaxinfer.options import EngineOptions
from jaxinfer.planner.table import format_fleet
from jaxinfer.units import MIB

MOST_MODELS = 16
"""Every combination of them is tried."""
FRONT_BYTES = 96 * MIB
"""The process behind the port, beside its pool for requests."""
FRONT_REQUEST_BYTES = 64 * MIB
FRONT_REQUEST_BYTES_WITH_IMAGES = 256 * MIB


@dataclass(frozen=True)
class Wanted:
    """A model as the user asked for it. A budget in its options is a cap on its share."""

    name: str
    model: str
    options: EngineOptions
    replicas: int = 1
    inherited: Collection[str] = ()
    """The options that were given for every model, and not for this one."""


@dataclass(frozen=True)
class Replica:
    options: EngineOptions
    """Its share is their budget, so its process comes to this plan again."""
    cards: tuple[int, ...]
    """Which of the machine's GPUs, or virtual devices, it sees."""
    threads: int | None
    plan: Mapping[str, Any]


@dataclass(frozen=True)
class PlannedModel:
    name: str
    replicas: tuple[Replica, ...]
    share_bytes: tuple[int, ...]
    """What all its replicas may use: of the host, and then of each card."""

    @property
    def takes_images(self) -> bool:
        return all(each.plan["vision"] for each in self.replicas)


@dataclass(frozen=True, repr=False)
class FleetPlan:
    models: tuple[PlannedModel, ...]
    room_bytes: tuple[int, ...]
    """For the models, in the order of their shares."""
    request_bytes: int
    """The pool of the process behind the port."""
    together: tuple[tuple[int, ...], ...]
    """The sets of models that fit at once, and to which no other could be added."""
    shortfall: str | None = None

    def has_room_for(self, models: Collection[PlannedModel]) -> bool:
        return all(sum(each.share_bytes[at] for each in models) <= room for at, room in enumerate(self.room_bytes))

    def require_fit(self) -> None:
        if self.shortfall:
            raise DoesNotFitError(self.shortfall)

    def to_json(self) -> dict[str, Any]:
        """The first model's plan, with the most that the host and each card hold when several are loaded."""
        sets = [[each for at in some for each in self.models[at].replicas] for some in self.together]
        front_bytes = FRONT_BYTES + self.request_bytes
        host = _fullest([[each.plan["host"] for each in some] for some in sets])
        host |= {
            "budget_bytes": self.room_bytes[0] + front_bytes,
            "request_bytes": host["request_bytes"] + self.request_bytes,
            "overhead_bytes": host["overhead_bytes"] + FRONT_BYTES,
            "total_bytes": host["total_bytes"] + front_bytes,
        }
        devices = []
        for card, budget_bytes in enumerate(self.room_bytes[1:]):
            uses = [
                [each.plan["devices"][each.cards.index(card)] for each in some if card in each.cards] for some in sets
            ]
            devices += [_fullest(uses) | {"index": card, "budget_bytes": budget_bytes}] if any(uses) else []
        if is_one_budget := not devices:
            shared = _fullest([[device for each in some for device in each.plan["devices"]] for some in sets])
            devices = [shared | {"budget_bytes": host["budget_bytes"]}]
        plans = [each.plan for model in self.models for each in model.replicas]
        return {
            **plans[0],
            "fits": self.shortfall is None,
            "platform": "cuda" if any(plan["platform"] == "cuda" for plan in plans) else "cpu",
            "one_budget": is_one_budget,
            "devices": devices,
            "host": host,
            "disk": _fullest([[model.replicas[0].plan["disk"] for model in self.models]]),
            "warnings": self._said("warnings"),
            "notes": [*filter(None, [self.shortfall]), *self._said("notes")],
            "suggestions": [],
            "models": [
                {
                    "name": model.name,
                    "replicas": [{"cards": list(each.cards), **each.plan} for each in model.replicas],
                }
                for model in self.models
            ],
            "together": [[self.models[at].name for at in some] for some in self.together] * (not self.shortfall),
        }

    def __repr__(self) -> str:
        return format_fleet(self.to_json())

    def _said(self, kind: str) -> list[str]:
        """What holds for every model is said once."""
        said = {model.name: model.replicas[0].plan[kind] for model in self.models}
        lines = (
            line if all(line in others for others in said.values()) else f"{name}: {line}"
            for name, own in said.items()
            for line in own
        )
        return list(dict.fromkeys(lines))


def _fullest(sets: Sequence[Sequence[Mapping[str, Any]]]) -> dict[str, Any]:
    """Adds up the sizes of the set that has the largest total."""
    usages = max(filter(None, sets), key=lambda some: sum(each.get("total_bytes", 0) for each in some))
    return {key: sum(each[key] for each in usages) if key.endswith("_bytes") else one for key, one in usages[0].items()}
