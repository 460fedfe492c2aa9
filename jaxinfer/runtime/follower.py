"""The whole life of a host whose rank is above 0."""

import logging
from contextlib import closing

from jaxinfer.models.description import ModelDescription
from jaxinfer.options import EngineOptions
from jaxinfer.planner.layout import Layout
from jaxinfer.runtime.runner import Runner

logger = logging.getLogger(__name__)


def follow(description: ModelDescription, layout: Layout, options: EngineOptions) -> None:
    """Runs this host's share of each of rank 0's steps, until rank 0 stops."""
    with closing(Runner(description, layout, options, compile_all=True)) as runner:
        assert runner.cluster is not None
        runner.warm_up()
        logger.info("Rank %d is ready.", options.node_rank)
        for step in runner.cluster.steps():
            runner.submit(step).result()
