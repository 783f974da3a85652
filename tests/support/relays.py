"""A relay on loopback that records what crosses it."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, port):
        self.records = []  # one for each direction of each connection
        self._target = "127.0.0.1", port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def has_seen(self, data):
        return any(data in record for record in self.records)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(self._target) as far:
            back = threading.Thread(target=self._copy, args=[far, near], daemon=True)
            back.start()
            self._copy(near, far)
            back.join()

    def _copy(self, source, sink):
        self.records.append(record := bytearray())
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                record += data
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
