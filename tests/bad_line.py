"""A TCP proxy on loopback that behaves like a bad line between one site and its server."""

import random
import socket
import time
from contextlib import suppress
from threading import Thread

DELAY, LOSS, RESEND = 0.05, 0.05, 0.3  # seconds each way; the share of pieces and connections; seconds for a lost piece
BREAK = 0.02  # the share of pieces at which the connection breaks


class BadLine:
    """TCP sends a lost packet again, so a lost piece arrives late. A connection may also break, at any point."""

    def __init__(self, server_port, seed):
        self._server_port, self._random = server_port, random.Random(seed)
        self._listener, self._open = socket.create_server(("127.0.0.1", 0)), set()
        self.port, self.is_cut, self.losses, self.breaks = self._listener.getsockname()[1], False, 0, 0
        Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_cut = True
        for end in list(self._open):
            self._drop(end)

    def close(self):
        self.cut()
        self._drop(self._listener)

    def _is_lost(self):
        self.losses += (is_lost := self._random.random() < LOSS)
        return is_lost

    def _accept(self):
        with suppress(OSError):
            while True:
                self._join(self._listener.accept()[0])

    def _join(self, site):
        if not (self.is_cut or self._is_lost()):
            with suppress(ConnectionError):
                server = socket.create_connection(("127.0.0.1", self._server_port))
                self._open |= {site, server}
                for ends in ((site, server), (server, site)):
                    Thread(target=self._carry, args=ends, daemon=True).start()
                return
        self._drop(site)

    def _carry(self, source, target):
        with suppress(OSError):
            while piece := source.recv(65536):
                if self._random.random() < BREAK:
                    self.breaks += 1
                    break
                time.sleep(DELAY + RESEND * self._is_lost())
                target.sendall(piece)
        self._drop(source)
        self._drop(target)

    def _drop(self, end):
        self._open.discard(end)
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()
