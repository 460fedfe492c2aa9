"""`jaxinfer serve`: the HTTP server."""

from typing import TYPE_CHECKING

from jaxinfer.cli.command import Command, Invocation
from jaxinfer.cli.loading import follow, shown_plan
from jaxinfer.options import EngineOptions, ServerOptions

if TYPE_CHECKING:
    from jaxinfer.engine.async_llm import AsyncLLM


def run(invocation: Invocation) -> None:
    options = invocation.engine
    if options.node_rank:
        follow(shown_plan(invocation.model, options), options)
        return

    def load() -> "AsyncLLM":
        plan = shown_plan(invocation.model, options)

        from jaxinfer.engine.async_llm import AsyncLLM

        return AsyncLLM.from_plan(plan.description, plan, options)

    from jaxinfer.serve.run import run as serve

    serve(load, invocation.options(ServerOptions))


COMMAND = Command(run, (ServerOptions, EngineOptions))
