"""A front whose models are real servers, in processes of their own, around a scripted engine that starts in no time."""

import asyncio
import os
import pickle
import socket
import sys
import threading
from pathlib import Path

import httpx

from jaxinfer.options import EngineOptions, ServerOptions
from jaxinfer.planner.fleet_plan import FRONT_REQUEST_BYTES, FleetPlan, PlannedModel, Replica
from jaxinfer.serve.front.fleet import Fleet
from jaxinfer.serve.front.process import Job
from jaxinfer.serve.front.run import FrontServer
from jaxinfer.serve.listener import claim_port, url_of
from jaxinfer.serve.run import Server, serve_until_signalled
from jaxinfer.serve.service import Service
from tests.serve.scripted import PLAN, ScriptedLLM

ROOT = Path(__file__).parents[3]
_START = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from tests.serve.front.stand_in import child; child()"
_HOST = dict.fromkeys(("weights_bytes", "request_bytes", "overhead_bytes", "total_bytes"), 1)
_PLAN = PLAN | {"task": "generate", "platform": "cpu", "host": _HOST, "warnings": []}


def child():
    """It answers with its process id. A model named `broken` fails to load, and one named `endless` never finishes."""
    job, llm = pickle.load(sys.stdin.buffer), ScriptedLLM()
    threading.Thread(target=lambda: os.read(0, 1) or os._exit(1), daemon=True).start()
    if job.model == "broken":
        sys.exit("error: Its weights are damaged.")
    llm.say(str(os.getpid()), then_wait=job.model == "endless")
    asyncio.run(serve_until_signalled(Server(Service(llm, job.server)), socket.socket(fileno=job.listener)))


def plan_of(names, room, replicas=1, **options):
    """Every model has a share of 1."""
    replica = Replica(EngineOptions(**options), (), None, _PLAN)
    models = tuple(PlannedModel(name, (replica,) * replicas, (1,)) for name in names)
    return FleetPlan(models, (room,), FRONT_REQUEST_BYTES, (tuple(range(len(names))[:room]),))


def live_front(names, *, room=2, replicas=1, **options):
    from tests.serve.live import LiveServer  # Its clients are slow to import, and a child needs none.

    jobs = [Job(name, EngineOptions(), ServerOptions(served_model_name=(name,))) for name in names]
    live = LiveServer.__new__(LiveServer)
    live.fleet = Fleet(
        plan_of(names, room, replicas), jobs, [sys.executable, "-c", _START], ServerOptions(**options), None
    )
    live.server, live.listener = FrontServer(live.fleet), claim_port("127.0.0.1", 0)
    live.url, live.loop = url_of(live.listener), asyncio.new_event_loop()
    live.thread = threading.Thread(target=live.loop.run_until_complete, args=[live.server.serve_on(live.listener)])
    live.http = httpx.Client(base_url=live.url, timeout=120, trust_env=False, verify=False)
    return live
