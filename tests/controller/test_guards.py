"""Keys, TLS, CORS, request ids, and what reaches the log."""

import json
import shutil
import ssl
import subprocess

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from servers import ANY_PORTS, Server, assert_one_line_error, run_paddock, wait_until

import paddock
from paddock.proto import inference_pb2 as api

BODY = {"prompt": "a private matter", "max_tokens": 99, "ignore_eos": True}
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def guarded(tiny_model, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_bytes("# old and new\r\nsecret-1\r\n\r\n secret-2 ".encode("utf-8-sig"))
    flags = ["--api-key-file", keys, "--allowed-origins", f'["{ORIGIN}"]', "--log-format", "json"]
    flags += ["--enable-log-requests", "--max-output-tokens", 7]
    with Server(tiny_model, *flags, env={"PADDOCK_API_KEY": "secret-3,secret-4"}) as server:
        server.keys = keys
        yield server
        assert "secret" not in server.log
        assert "private" not in server.log


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_any_of_the_keys_opens_both_ports(guarded):
    for number in range(1, 5):
        for headers in (bearer(f"secret-{number}"), {"x-api-key": f"secret-{number}"}):
            assert guarded.request("/v1/models", headers=headers)[0] == 200
        with paddock.Client(guarded.address, api_key=f"secret-{number}") as client:
            assert client.generate(**BODY).usage.completion_tokens == 7
    env = {"PADDOCK_API_KEY": "secret-4", "PADDOCK_GRPC_PORT": guarded.grpc_port}
    assert ": ready" in run_paddock("status", env=env).stdout


@pytest.mark.parametrize("key", [None, "", "secret", "secret-11", "# old and new", "é"])
def test_no_other_key_opens_any_route(guarded, key):
    headers = {} if key is None else bearer(key)
    for path in ("/v1/completions", "/v1/messages", "/tokenize", "/status", "/health/../status"):
        assert guarded.request(path, BODY, headers=headers)[0] == 401


def test_every_grpc_method_wants_a_key_but_probes_do_not(guarded):
    with grpc.insecure_channel(guarded.address) as channel:
        for service in api.DESCRIPTOR.services_by_name.values():
            for method in service.methods:
                with pytest.raises(grpc.RpcError) as raised:
                    list(channel.unary_stream(f"/{service.full_name}/{method.name}")(b""))
                assert raised.value.code().name == "UNAUTHENTICATED", method.name
        request = health_pb2.HealthCheckRequest(service="liveness")
        assert health_pb2_grpc.HealthStub(channel).Check(request).status == 1
    assert [guarded.request(path)[0] for path in ("/health", "/health/live", "/metrics")] == [
        200
    ] * 3


def test_keys_rotate_without_a_restart(guarded):
    before = guarded.keys.read_bytes()
    guarded.keys.write_text("secret-2\nsecret-5\n")
    wait_until(lambda: guarded.request("/status", headers=bearer("secret-5"))[0] == 200)
    assert guarded.request("/status", headers=bearer("secret-1"))[0] == 401
    guarded.keys.write_bytes(before)
    wait_until(lambda: guarded.request("/status", headers=bearer("secret-1"))[0] == 200)


def test_only_listed_origins_pass_cors(guarded, server):
    def allowed(one, origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        with one.open("/v1/completions", headers=asking, method="OPTIONS") as response:
            return response.headers["access-control-allow-origin"]

    assert allowed(guarded, ORIGIN) == ORIGIN
    assert allowed(guarded, "https://other.example") is allowed(server, ORIGIN) is None


@pytest.mark.parametrize(("offered", "is_kept"), [("trace-7", True), ('a "b"', False)])
def test_a_request_id_is_in_the_reply_and_the_log(guarded, offered, is_kept):
    headers = bearer("secret-3") | {"X-Request-Id": offered}
    with guarded.open("/v1/completions", BODY, headers) as response:
        name = response.headers["x-request-id"]
        assert (json.load(response)["id"], name == offered) == (f"cmpl-{name}", is_kept)
    wait_until(lambda: name in guarded.log)
    [entry] = [e for e in map(json.loads, guarded.log.splitlines()) if e.get("request_id") == name]
    assert (entry["message"], entry["completion_tokens"]) == ("request completed", 7)


def test_a_logged_prompt_stays_on_its_line(tiny_model):
    with Server(tiny_model, "--log-prompts") as server:
        server.client.generate("one\n\x1b[2Jtwo", max_tokens=1)
        wait_until(lambda: 'prompts=["one\\n\\u001b[2Jtwo"]' in server.log)


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pems"), trustme.CA()
    own = authority.issue_cert("127.0.0.1")
    for name, blob in {
        "ca": authority.cert_pem,
        "cert": own.cert_chain_pems[0],
        "key": own.private_key_pem,
        "client": authority.issue_cert("client.example").private_key_and_cert_chain_pem,
        "stranger": trustme.CA().issue_cert("client.example").private_key_and_cert_chain_pem,
    }.items():
        blob.write_to_path(folder / name)
    return folder


@pytest.mark.parametrize("is_mutual", [False, True])
def test_tls_on_both_ports(tiny_model, pems, is_mutual):
    flags = ["--ssl-certfile", pems / "cert", "--ssl-keyfile", pems / "key"]
    with Server(tiny_model, *flags, *["--ssl-ca-certs", pems / "ca"] * is_mutual) as server:
        with pytest.raises(paddock.RequestError, match="does it want TLS"):
            server.client.status()
        for shown in (None, pems / "stranger", pems / "client"):
            context = ssl.create_default_context(cafile=pems / "ca")
            if shown:
                context.load_cert_chain(shown)
            with paddock.Client(server.address, tls_ca=pems / "ca", tls_cert=shown) as client:
                if is_mutual and shown != pems / "client":
                    with pytest.raises(OSError):
                        server.request("/health", context=context)
                    with pytest.raises(paddock.RequestError):
                        client.status()
                else:
                    assert server.request("/v1/completions", BODY, context=context)[0] == 200
                    assert client.status().ready
        trusting = ["--tls-ca", pems / "ca", "--tls-cert", pems / "client"]
        assert ": ready" in run_paddock("status", "--grpc-port", server.grpc_port, *trusting).stdout
        if shutil.which("grpcurl"):
            files = ["-cacert", pems / "ca", "-cert", pems / "client", "-key", pems / "client"]
            assert b"paddock.v1" in subprocess.check_output(
                ["grpcurl", *files, server.address, "list"]
            )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ssl-certfile cert", "PEM private key"),
        ("--ssl-certfile cert --ssl-keyfile client", "is not the key of"),
        ("--ssl-certfile client --ssl-ca-certs key", "holds no PEM certificate"),
        ("--ssl-keyfile key", "need --ssl-certfile"),
        ("--api-key-file /dev/null", "holds no key"),
        ("--api-key=", "it is empty"),
    ],
)
def test_a_guard_that_would_not_work_stops_the_start(tiny_model, pems, flags, cause):
    result = run_paddock("serve", tiny_model, *ANY_PORTS, *flags.split(), cwd=pems)
    assert_one_line_error(result, cause)
