"""`jaxinfer plan`: what fits and where it goes."""

import json
from dataclasses import dataclass

from jaxinfer.cli.command import Command, Invocation
from jaxinfer.cli.standard_streams import require_stdout
from jaxinfer.options import EngineOptions, Options, switch


@dataclass(frozen=True)
class PlanOptions(Options):
    json: bool = switch(False, "Print the plan as JSON, also when it does not fit.")


def run(invocation: Invocation) -> None:
    from jaxinfer.planner.api import plan_with

    require_stdout()
    plan = plan_with(invocation.model, invocation.engine)
    print(json.dumps(plan.to_json(), indent=2) if invocation.options(PlanOptions).json else plan, flush=True)
    plan.require_fit()


COMMAND = Command(run, (PlanOptions, EngineOptions))
