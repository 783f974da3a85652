"""HTTP as bytes on a socket, for what no client library would send."""

import http.client
import json
import socket


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 60)


def head(path="/v1/completions", length=None, *lines, version="1.1"):
    lines = ["Host: localhost", *([f"Content-Length: {length}"] * (length is not None)), *lines]
    return "\r\n".join([f"POST {path} HTTP/{version}", *lines, "", ""]).encode()


def post(body, *lines, path="/v1/completions", version="1.1"):
    data = json.dumps(body).encode()
    return head(path, len(data), *lines, version=version) + data


def read_reply(connection):
    """The status, and the JSON."""
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.load(response)


def read_all(connection):
    with connection.makefile("rb") as file:
        return file.read()
