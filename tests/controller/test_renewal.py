"""Certificates that are replaced under a running server."""

import socket
import ssl

import pytest
import trustme
from certificates import as_certbot, as_kubernetes, files_of, in_place
from hosts import LONG_ANSWER, tokens_of
from networks import events
from servers import Server

import paddock


class Caller:
    """Trusts one authority, and shows a certificate from another or the same."""

    def __init__(self, server, folder, trusted, issuer):
        self._server = server
        self._files = {"tls_ca": folder / f"{id(self)}.ca", "tls_cert": folder / f"{id(self)}.pem"}
        trusted.cert_pem.write_to_path(self._files["tls_ca"])
        own = issuer.issue_cert("client.example").private_key_and_cert_chain_pem
        own.write_to_path(self._files["tls_cert"])
        self.context = ssl.create_default_context(cafile=self._files["tls_ca"])
        self.context.load_cert_chain(self._files["tls_cert"])

    def client(self):
        return paddock.Client(self._server.address, **self._files)

    def get(self, session=None):
        """Returns the TLS session if the HTTP port has answered."""
        address = "127.0.0.1", int(self._server.url.rpartition(":")[2])
        options = {"server_hostname": address[0], "session": session}
        try:
            with self.context.wrap_socket(socket.create_connection(address), **options) as wire:
                wire.sendall(b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
                return wire.session if b" 200 " in wire.recv(99) else None
        except OSError:
            return None

    def is_served(self):
        """On new connections. Both ports must agree."""
        try:
            with self.client() as client:
                by_grpc = client.status().ready
        except paddock.RequestError:
            by_grpc = False
        assert by_grpc == bool(self.get())
        return by_grpc


@pytest.fixture(scope="module")
def secure(slow_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    in_place(folder, files_of(trustme.CA()))
    flags = ["--ssl-certfile", folder / "tls.crt", "--ssl-keyfile", folder / "tls.key"]
    with Server(slow_model, *flags, "--ssl-ca-certs", folder / "ca.crt", "--workers", 1) as server:
        server.folder = folder
        yield server


@pytest.mark.parametrize("put", [in_place, as_kubernetes, as_certbot])
def test_both_ports_take_up_a_certificate_and_client_authorities(secure, tmp_path, put):
    old, new = trustme.CA(), trustme.CA()
    put(secure.folder, files_of(old))
    before = Caller(secure, tmp_path, old, old)
    assert before.is_served()
    put(secure.folder, files_of(new))
    assert Caller(secure, tmp_path, new, new).is_served()
    assert not Caller(secure, tmp_path, old, new).is_served()
    assert not Caller(secure, tmp_path, new, old).is_served()


def test_open_streams_go_on_but_a_removed_authority_cannot_resume(secure, tmp_path):
    ours, theirs = trustme.CA(), trustme.CA()
    files = files_of(ours)
    as_kubernetes(secure.folder, files | {"ca.crt": theirs.cert_pem.bytes()})
    caller = Caller(secure, tmp_path, ours, theirs)
    assert caller.get(session := caller.get())
    body = {"prompt": "a", "stream": True} | LONG_ANSWER
    with caller.client() as client:
        by_http = events(secure.open("/v1/completions", body, context=caller.context))
        by_grpc = client.stream("a", **LONG_ANSWER)
        head, _ = next(by_grpc), next(by_http)
        as_kubernetes(secure.folder, files)
        assert not caller.get(session)
        assert Caller(secure, tmp_path, ours, ours).is_served()
        assert len(tokens_of([head, *by_grpc])) == LONG_ANSWER["max_tokens"]
        assert list(by_http)[-1]["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("name", "length", "cause"),
    [
        ("tls.crt", None, "is not the key of"),
        ("tls.crt", 300, "must hold a PEM certificate"),
        ("tls.key", 0, "its PEM private key"),
        ("ca.crt", 300, "holds no PEM certificate"),
        ("ca.crt", 0, "holds no PEM certificate"),
        ("tls.key", "gone", "cannot read"),
    ],
)
def test_a_renewal_that_is_half_done_keeps_the_old_files(secure, tmp_path, name, length, cause):
    old, new = trustme.CA(), trustme.CA()
    as_kubernetes(secure.folder, files_of(old))
    caller, renewed = Caller(secure, tmp_path, old, old), files_of(new)
    assert caller.is_served()
    start = len(secure.log)
    if length == "gone":
        (secure.folder / name).unlink()
    else:
        in_place(secure.folder, {name: renewed[name][:length]})
    assert caller.is_served() and caller.is_served()
    [line] = secure.log[start:].splitlines()
    assert "keeping the old certificates" in line and cause in line and name in line
    in_place(secure.folder, renewed)
    assert Caller(secure, tmp_path, new, new).is_served()
