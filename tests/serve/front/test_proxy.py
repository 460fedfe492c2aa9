"""The front, with real processes behind it."""

import os
import signal

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from jaxinfer.options import EngineOptions, ServerOptions
from jaxinfer.serve.front import fleet
from jaxinfer.serve.front.process import Job
from tests.serve.front.stand_in import live_front, plan_of
from tests.serve.live import HI, wait_until


def pid_of(front, messages=HI, **body):
    return int(front.chat(messages, **body)["choices"][0]["message"]["content"])


def samples(front, name):
    families = text_string_to_metric_families(front.http.get("/metrics").text)
    return {each.labels["model"]: each.value for family in families for each in family.samples if each.name == name}


def test_models_load_when_asked_for_and_one_that_fails_or_dies_harms_no_other():
    with live_front(["a", "endless", "broken"], room=3) as front:
        assert [each["state"] for each in front.http.get("/v1/models").json()["data"]] == ["unloaded"] * 3
        unknown = front.http.post("/v1/chat/completions", json={"model": "b", "messages": HI})
        assert (unknown.status_code, unknown.json()["error"]["code"]) == (404, "model_not_found")
        assert front.http.post("/v1/completions", content=b"{").status_code == 400

        first = pid_of(front, model="a")
        assert pid_of(front) == first
        assert front.chunks("/v1/chat/completions", model="a", messages=HI)[-1]["model"] == "a"
        assert front.http.post("/v1/chat/completions", json={"model": "a"}).status_code == 400

        for _ in range(2):
            refused = front.http.post("/v1/messages", json={"model": "broken", "messages": HI, "max_tokens": 1})
            assert refused.status_code == 503
            assert refused.json()["error"]["message"] == "broken failed to load. Its weights are damaged."
        assert samples(front, "jaxinfer_model_loads_total") == {"a": 1, "endless": 0, "broken": 1}

        with front.stream("/v1/completions", model="endless", prompt="Hi"):
            pass
        wait_until(
            lambda: samples(front, "jaxinfer_http_requests_total").get("endless") and not front.fleet.open_requests
        )
        with front.stream("/v1/completions", model="endless", prompt="Hi") as lines:
            next(lines)
            [endless] = (
                each for each in psutil.Process().children() if each.pid != first and "stand_in" in str(each.cmdline())
            )
            endless.kill()
            assert "endless has stopped. Its process was killed" in list(lines)[-2]
        assert pid_of(front, model="a") == first
        assert not psutil.pid_exists(endless.pid)
    assert not psutil.pid_exists(first)


@pytest.mark.slow
def test_a_process_is_gone_before_another_takes_its_room_and_answers_only_the_front():
    with live_front(["a", "b"], room=1, api_key="secret") as front:
        assert front.http.post("/v1/chat/completions", json={"messages": HI}).status_code == 401
        front.http.headers["x-api-key"] = "secret"
        first = pid_of(front, model="a")
        assert front.http.get(front.fleet.by_name["a"].processes[0].url + "/plan").status_code == 401
        second = pid_of(front, model="b")
        assert not psutil.pid_exists(first)

        os.kill(second, signal.SIGKILL)
        wait_until(lambda: not samples(front, "jaxinfer_replicas_loaded")["b"])
        assert pid_of(front, model="b") not in (first, second)


@pytest.mark.slow
def test_replicas_keep_their_conversations_and_their_stored_responses():
    with live_front(["a"], replicas=2) as front:
        chats = [[{"role": "system", "content": f"You are number {number}. " * 10}, *HI] for number in range(4)]
        homes = [pid_of(front, chat, model="any") for chat in chats]
        assert len(set(homes)) == 2
        for chat, home in [*zip(chats, homes, strict=True)][::-1]:
            assert pid_of(front, [*chat, {"role": "assistant", "content": "Hello"}, *HI]) == home

        for response in [front.post("/v1/responses", input="Hi") for _ in range(2)]:
            for _ in range(2):
                later = front.post("/v1/responses", input="And?", previous_response_id=response["id"])
                assert later["output"][0]["content"] == response["output"][0]["content"]
            assert front.http.get(f"/v1/responses/{response['id']}").json() == response
            assert front.http.delete(f"/v1/responses/{response['id']}").status_code == 200
            assert front.http.get(f"/v1/responses/{response['id']}").status_code == 404

        os.kill(homes[0], signal.SIGKILL)
        wait_until(lambda: samples(front, "jaxinfer_replicas_loaded") == {"a": 1})
        assert pid_of(front, chats[0]) == homes[1]


def test_a_large_body_at_an_idle_front_is_never_told_to_wait():
    with live_front(["a"]) as front:
        for size, status in ((7 << 19, 200), (4 << 20, 400)):
            body = '{"prompt": "Hi", "unused": "%s"}' % ("a" * size + "é")
            response = front.http.post("/v1/completions", content=body.encode())
            assert (response.status_code, "--request-memory" in response.text) == (status, status == 400)


def test_each_process_draws_its_own_samples_from_the_seed(monkeypatch):
    monkeypatch.setattr(fleet, "ModelProcess", lambda label, command, job, replica, http: replica.options.seed)
    plan = plan_of(["a"], room=1, replicas=2, seed=7)
    front = fleet.Fleet(plan, [Job("a", EngineOptions(), ServerOptions())], [], ServerOptions(), None)
    front.http, seeds = None, []
    for replica in (0, 1, 0):
        seeds.append(front._start(0, replica))
        front.residency.models[0].loads += 1
    assert (seeds[0], len(set(seeds))) == (7, 3)
