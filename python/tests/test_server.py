"""`serve` on the wire: its key, its limits, repeated requests, and many at once."""

import asyncio
import http.client
import json
import re
import resource
import signal
import stat
from pathlib import Path

import openai
import pytest
import tinker
from tinker.proto.request_conv import forward_backward_request_to_proto
from tinker.types import ForwardBackwardInput, ForwardBackwardRequest

from serving import Server, datum, prompt, teach

# The client calls plain completions deprecated, though harnesses need them.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
TEXT = {"model": "base", "prompt": "a", "max_tokens": 4}


def send(server, route, body, **headers):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    body = body if isinstance(body, bytes) else json.dumps(body)
    connection.request("POST", route, body, {"X-API-Key": server.key} | headers)
    with connection.getresponse() as response:
        return response.status, response.read()


def test_every_route_needs_the_key(server):
    assert stat.S_IMODE((server.out / "key").stat().st_mode) == 0o600
    for route in ("/v1/completions", "/api/v1/create_session", "/api/v1/healthz", "/none"):
        for key in ("", server.key[:-1], server.key + "0"):
            assert send(server, route, TEXT, **{"X-API-Key": key})[0] == 401


@pytest.mark.parametrize(
    ("route", "body", "headers", "status"),
    [
        ("/v1/completions", b"", {"Content-Length": str(17 << 20)}, 413),
        ("/v1/completions", b"[" * 100_000, {}, 400),
        ("/v1/completions", TEXT | {"n": 1024, "max_tokens": 250, "logprobs": 20}, {}, 400),
        ("/v1/completions", TEXT | {"logprobs": 2**64 - 1}, {}, 400),
        ("/v1/completions", TEXT | {"prompt": []}, {}, 400),
        ("/v1/completions", TEXT | {"prompt": [[]], "echo": True, "logprobs": 1}, {}, 400),
        ("/api/v1/forward_backward", b"\xff" * 9, {}, 400),
        ("/api/v1/retrieve_future", {"request_id": "none"}, {}, 410),
        ("/api/v1/session_heartbeat", {"session_id": "none"}, {}, 410),
        ("/api/v1/weights_info", {"tinker_path": "tinker://../weights/key"}, {}, 400),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_and_the_next_is_answered(server, route, body, headers, status):
    assert send(server, route, body, **headers)[0] == status
    assert send(server, "/v1/completions", TEXT)[0] == 200


def test_requests_run_once_and_in_order_however_they_come(server):
    model, expected = server.trainer().model_id, teach(server.trainer(), "abc").metrics
    inputs = ForwardBackwardInput(data=[datum("abc")], loss_fn="cross_entropy")
    request = ForwardBackwardRequest(forward_backward_input=inputs, model_id=model, seq_id=1)
    step = ("/api/v1/optim_step", {"model_id": model, "seq_id": 2, "adam_params": {}})
    passed = ("/api/v1/forward_backward", forward_backward_request_to_proto(request).SerializeToString())
    later = ("/api/v1/optim_step", step[1] | {"seq_id": 3})
    for _ in range(2):
        futures = [send(server, *one)[1] for one in (step, passed, passed, step, later)]
        stepped, idle = (json.loads(send(server, "/api/v1/retrieve_future", futures[at])[1]) for at in (0, 4))
        assert (stepped["metrics"], idle["metrics"]) == (expected, {"skipped": 1})


def peak_bytes(server):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


def test_2000_requests_at_once_are_all_answered_in_bounded_memory(server):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    host, port = server.url.removeprefix("http://").split(":")
    before, count = peak_bytes(server), 2000

    async def ask(connected, number):
        reader, writer = await asyncio.open_connection(host, port)
        await connected.wait()
        body = json.dumps(TEXT | {"seed": number % 2, "prompt": [number % 4 + 1] * 9})
        head = f"X-API-Key: {server.key}\r\nContent-Length: {len(body)}\r\nConnection: close"
        writer.write(f"POST /v1/completions HTTP/1.1\r\nHost: {host}\r\n{head}\r\n\r\n{body}".encode())
        answer = await reader.read()
        writer.close()
        return json.loads(answer.partition(b"\r\n\r\n")[2])["choices"][0]["text"]

    async def all_at_once():
        connected = asyncio.Barrier(count)
        return await asyncio.gather(*(ask(connected, number) for number in range(count)))

    texts = asyncio.run(all_at_once())
    assert texts == texts[:4] * (count // 4) and len(set(texts)) > 1
    sampler, settings = (
        server.service().create_sampling_client(base_model="base").result(),
        tinker.SamplingParams(max_tokens=2, stop=[]),
    )
    futures = [sampler.sample(prompt("abc"), 1, settings) for _ in range(count)]
    assert all(len(future.result().sequences[0].tokens) == 2 for future in futures)
    assert peak_bytes(server) - before < 256 << 20


def test_a_client_that_leaves_frees_its_place_and_ctrl_c_stops_the_server(base):
    with Server(".", "--no-training") as own:
        # Were these not cancelled, they would draw some 13 million tokens first.
        endless = TEXT | {"prompt": ["a"] * 100, "n": 512, "max_tokens": 256, "temperature": 0}
        with pytest.raises(openai.APITimeoutError):
            own.openai.completions.create(**endless, timeout=0.5)
        assert own.openai.completions.create(**TEXT, timeout=60).usage.prompt_tokens == 1
        own.process.send_signal(signal.SIGINT)
        assert own.process.wait() != 0
