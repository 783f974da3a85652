"""What the network, a stranger and an impostor get from a join."""

import contextlib
import pickle
import ssl
from array import array
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme
from certificates import as_kubernetes, files_of
from cryptography.exceptions import InvalidSignature
from cryptography.x509 import load_pem_x509_certificate as parse
from hosts import SECRET, Host, free_port, serving_hosts, try_to_join
from relays import Relay
from servers import Server

from paddock.contract.wire import VERSION
from paddock.host.joining.authority import Authority
from paddock.proto import join_pb2 as join
from paddock.proto import join_pb2_grpc

AT_ONCE = ["--join-timeout", "1ms"]
WRONG_SECRET = {"PADDOCK_JOIN_SECRET": "another secret of the tests"}


@pytest.fixture(scope="module")
def ours():
    return Authority(*SECRET.values())


@pytest.fixture(scope="module")
def theirs():
    return Authority(*WRONG_SECRET.values())


@pytest.fixture(scope="module")
def main(tiny_model):
    with Server(tiny_model, "--workers", 0, "--join-port", port := free_port(), env=SECRET) as made:
        made.join_port = port
        yield made


def test_nothing_crosses_in_clear(main):
    prompt = [300 + 7 * n % 100 for n in range(40)]
    with Relay(main.join_port) as relay, Host(relay.port, "a-hosts-name", "--workers", 1) as host:
        host.wait_until(lambda: serving_hosts(main))
        answer = main.client.generate(
            prompt, regex="a private grammar", cache_salt="a-salt-of-ours"
        )
        assert answer.choices[0].text == "a private grammar"
        # The host's stream and its worker's, in both directions.
        assert len(relay.records) == 4
        token_ids = array("I", prompt).tobytes()
        secret = SECRET["PADDOCK_JOIN_SECRET"].encode()
        for private in (token_ids, b"private grammar", b"a-salt-of-ours", b"a-hosts-name", secret):
            assert not relay.has_seen(private)
        assert all(record.startswith(b"\x16\x03") for record in relay.records)  # a TLS handshake


def is_answered(channel):
    greeting = join.JoinRequest(greeting=join.Greeting(version=VERSION))
    with channel:
        try:
            return next(
                join_pb2_grpc.HostServiceStub(channel).Join(iter([greeting]))
            ).welcome.instance
        except grpc.RpcError as error:
            assert "failed to connect" in error.details()
            return False


def test_a_stranger_gets_no_further_than_the_handshake(main, ours, theirs):
    address, member = f"127.0.0.1:{main.join_port}", ours.issue_to_host()

    def showing(*pems):
        credentials = grpc.ssl_channel_credentials(ours.certificate, *map(str.encode, pems))
        naming = [("grpc.default_authority", member.controller_name)]
        return grpc.secure_channel(address, credentials, naming)

    stranger = theirs.issue_to_host()
    assert is_answered(showing(member.key, member.certificate))
    assert not is_answered(showing(stranger.key, stranger.certificate))
    assert not is_answered(showing())
    assert not is_answered(grpc.insecure_channel(address))


def test_a_stranger_is_shown_nothing_to_test_guesses_against(main, ours):
    shown = ssl.get_server_certificate(("127.0.0.1", main.join_port))
    assert ours.issue_to_host().controller_name not in str(parse(shown.encode()).subject)
    with pytest.raises(InvalidSignature):
        parse(shown.encode()).verify_directly_issued_by(parse(ours.certificate))


def test_the_certificates_hold_under_any_clock(ours):
    host, (_, controller) = ours.issue_to_host(), ours.issue_to_controller()
    for one in map(parse, (ours.certificate, host.certificate.encode(), controller.chain)):
        one.verify_directly_issued_by(parse(ours.certificate))
        assert one.not_valid_before_utc.year < 1970 and one.not_valid_after_utc.year > 9000


def test_what_ray_hands_to_a_node_does_not_hold_the_secret(ours):
    assert SECRET["PADDOCK_JOIN_SECRET"].encode() not in pickle.dumps(ours.issue_to_host())


class Impostor(join_pb2_grpc.HostServiceServicer):
    """Lets anyone in, and answers as best it can without the secret."""

    def __init__(self):
        self.greetings = []

    def Join(self, requests, context):
        self.greetings.append(greeting := next(requests).greeting)
        yield join.JoinResponse(welcome=join.Welcome(countersign=greeting.token))


@contextlib.contextmanager
def listening(servicer, *pairs):
    server = grpc.server(ThreadPoolExecutor(1))
    join_pb2_grpc.add_HostServiceServicer_to_server(servicer, server)
    if pairs:
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials(pairs))
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield port
    finally:
        server.stop(None)


def test_a_host_tells_nothing_to_a_man_in_the_middle(ours, theirs):
    member, impostor = ours.issue_to_host(), Impostor()
    forged = files_of(trustme.CA(), member.controller_name)  # the name can be overheard
    for pairs, cause in [
        (theirs.issue_to_controller(), "the join secrets differ"),
        ([(forged["tls.key"], forged["tls.crt"])], "is not a controller's --join-port"),
        ([(member.key.encode(), member.certificate.encode())], "is not a controller's"),
    ]:
        with listening(impostor, *pairs) as port:
            assert cause in try_to_join(port)
    assert not impostor.greetings


def test_an_operators_certificate_does_not_stand_in_for_the_secret(tmp_path):
    as_kubernetes(tmp_path, files := files_of(trustme.CA()))
    with listening(Impostor(), (files["tls.key"], files["tls.crt"])) as port:
        assert "lacks the join secret" in try_to_join(port, "--join-ca-file", tmp_path / "ca.crt")


def test_a_host_does_not_fall_back_to_a_controller_that_does_not_encrypt():
    with listening(impostor := Impostor()) as port:
        assert try_to_join(port).endswith("is not a controller's --join-port")
    assert not impostor.greetings


def test_an_operators_certificates_are_checked_and_renewed(tiny_model, tmp_path):
    port, trusting = free_port(), ["--join-ca-file", tmp_path / "ca.crt"]
    as_kubernetes(tmp_path, files_of(trustme.CA(), "localhost"))
    (tmp_path / "old.crt").write_bytes((tmp_path / "ca.crt").read_bytes())
    flags = ["--join-certfile", tmp_path / "tls.crt", "--join-keyfile", tmp_path / "tls.key"]
    with (
        Server(tiny_model, "--workers", 0, "--join-port", port, *flags, env=SECRET) as main,
        Host(port, "a", "--workers", 1, *trusting, address="localhost") as host,
    ):
        assert "for another name" in try_to_join(port, *AT_ONCE, *trusting)
        line = try_to_join(port, *trusting, env=WRONG_SECRET, address="localhost")
        assert "the join secrets differ" in line
        host.wait_until(lambda: serving_hosts(main))
        expected = main.client.generate("a", seed=1, max_tokens=20).choices

        as_kubernetes(tmp_path, files_of(trustme.CA(), "localhost"))
        stale = ["--join-ca-file", tmp_path / "old.crt"]
        assert "does not vouch" in try_to_join(port, *AT_ONCE, *stale, address="localhost")
        [before] = main.workers
        main.client.restart()  # the new worker must trust the new certificate
        assert main.workers[0].pid != before.pid
        assert main.client.generate("a", seed=1, max_tokens=20).choices == expected
        assert main.log.count("host a joins") == 1
