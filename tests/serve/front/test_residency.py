"""Which models are loaded, and which replica is chosen. Processes are stand-ins, and the clock is the test's."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from jaxinfer.serve.front import residency
from jaxinfer.serve.front.affinity import MOST_EXTRA_REQUESTS, Affinity, prefix_keys
from tests.serve.front.stand_in import plan_of


class Process:
    failure = None

    def __init__(self):
        self.has_loaded, self.settled, self._unwanted = False, asyncio.Event(), asyncio.Event()
        self.stop = self._unwanted.set
        self.life = asyncio.create_task(self._live())

    is_ready = property(lambda self: self.has_loaded)
    is_stopping = property(lambda self: self._unwanted.is_set())

    async def _live(self):
        await turns(3)
        self.has_loaded = True
        self.settled.set()
        await self._unwanted.wait()
        await turns(3)


async def turns(count=30):
    for _ in range(count):
        await asyncio.sleep(0)


class Rig:
    """Room for two of the models a, b and c."""

    def __init__(self, clock, idle_seconds=None):
        self.clock, self.started = clock, []
        self.residency = residency.Residency(plan_of("abc", room=2), self._start, idle_seconds)

    def _start(self, number, replica):
        assert sum(not process.life.done() for process in self.started) < 2
        self.started.append(Process())
        return self.started[-1]

    @property
    def loaded(self):
        return "".join(model.planned.name for model in self.residency.models if model.state == "loaded")

    async def use(self, name, until=None):
        async with self.residency.using(self.residency.models["abc".index(name)]) as ready:
            await (until.wait() if until else turns(5))
            assert not ready[0].is_stopping
            self.clock.now += 0.01

    async def wait(self, seconds=0):
        await turns()
        self.clock.now += seconds
        self.residency.advance()
        await turns()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(residency, "time", clock)
    return clock


def test_the_least_recently_used_idle_model_makes_room(clock):
    async def run():
        rig, done = Rig(clock), asyncio.Event()
        for name in "abac":
            await rig.use(name)
        assert rig.loaded == "ac"
        busy = asyncio.create_task(rig.use("a", done))
        await rig.wait()
        for name in "cb":
            await rig.use(name)
        assert rig.loaded == "ab"
        done.set()
        await busy

    asyncio.run(run())


def test_a_model_that_is_never_idle_gives_way_to_one_that_has_waited(clock):
    async def run():
        rig, done = Rig(clock), {name: asyncio.Event() for name in "ab"}
        tasks = [asyncio.create_task(rig.use(name, done[name])) for name in "ab"]
        await rig.wait(1)
        waiting = asyncio.create_task(rig.use("c"))
        await rig.use("a")
        await rig.use("b")
        await rig.wait(residency.PATIENCE_SECONDS)
        late = asyncio.create_task(rig.use("a"))
        await rig.use("b")
        await rig.wait()
        assert (rig.loaded, waiting.done(), late.done()) == ("ab", False, False)

        done["a"].set()
        await asyncio.wait_for(asyncio.gather(waiting, late), 60)
        done["b"].set()
        await asyncio.gather(*tasks)

    asyncio.run(run())


def test_two_busy_models_do_not_take_turns_at_giving_way(clock):
    async def run():
        rig, seconds = Rig(clock), random.Random(0)

        async def client(model):
            while True:
                async with rig.residency.using(model):
                    end = clock.now + seconds.uniform(2, 10)
                    while clock.now < end:
                        await turns(1)

        clients = [asyncio.create_task(client(model)) for model in rig.residency.models[:2] * 16]
        await rig.wait(1)
        waiting = asyncio.create_task(rig.use("c"))
        for _ in range(int(residency.PATIENCE_SECONDS) + 14):
            await rig.wait(1)
        assert waiting.done()
        await rig.residency.close()
        for each in clients:
            each.cancel()

    asyncio.run(run())


def test_a_client_that_gives_up_costs_no_model_its_place(clock):
    async def run():
        rig, done = Rig(clock), asyncio.Event()
        tasks = [asyncio.create_task(rig.use(name, done)) for name in "abc"]
        await rig.wait(residency.PATIENCE_SECONDS)
        tasks.pop().cancel()
        await rig.wait()
        done.set()
        await asyncio.gather(*tasks, rig.use("a"), rig.use("b"))
        assert (rig.loaded, len(rig.started)) == ("ab", 2)

    asyncio.run(run())


def test_only_an_idle_model_times_out(clock):
    async def run():
        rig, done = Rig(clock, idle_seconds=60), asyncio.Event()
        busy = asyncio.create_task(rig.use("a", done))
        await rig.use("b")
        await rig.wait(59)
        assert rig.loaded == "ab"
        await rig.wait(2)
        assert rig.loaded == "a"
        done.set()
        await busy

    asyncio.run(run())


@pytest.mark.parametrize("seed", range(5))
def test_mixed_requests_all_end_and_never_overfill_the_room(clock, seed):
    async def run():
        rig, choices = Rig(clock), random.Random(seed)

        async def client():
            for _ in range(25):
                await rig.use(choices.choice("aaabbc"))

        clients = asyncio.gather(*(client() for _ in range(8)))
        for _ in range(1000):
            await rig.wait(1)
            if clients.done():
                break
        clients.result()
        assert not rig.residency.waiting and not any(model.users for model in rig.residency.models)

    asyncio.run(run())


def test_a_shared_start_keeps_to_its_replica_until_that_is_far_busier():
    affinity, system = Affinity(), "Be brief. " * 20
    first, second, other = (prefix_keys({"prompt": text}) for text in (system + "a" * 99, system + "b" * 99, "c" * 99))

    assert affinity.choose("m", first, {0: 1, 1: 0}) == 1
    assert affinity.choose("m", other, {0: 0, 1: 0}) == 0
    assert affinity.choose("m", second, {0: 0, 1: MOST_EXTRA_REQUESTS - 1}) == 1
    assert affinity.choose("m", second, {0: 0, 1: MOST_EXTRA_REQUESTS}) == 0
    assert affinity.choose("m", first, {0: 0, 1: 1}) == 1
