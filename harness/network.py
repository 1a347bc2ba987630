"""TCP proxies on loopback, in front of brokers. Cutting them is a network partition for the clients that use them."""

import socket
import socketserver
import threading
from contextlib import suppress
from functools import partial

from kafka.protocol.producer import ProduceRequest

from harness.broker import free_port


def read_frame(file):
    """Returns one request or response of Kafka's protocol, or no bytes at the end."""
    size = file.read(4)
    return size and size + file.read(int.from_bytes(size))


def writes_to(request, topic):
    """The name of a request's first topic follows its header."""
    return int.from_bytes(request[4:6]) == ProduceRequest.API_KEY and topic.encode() in request[:200]


class Network:
    """While it is cut, no connection is refused or closed, and none carries anything, in either direction.

    What was sent meanwhile arrives when it heals, even if its sender has given up and closed, as TCP would have it.
    """

    def __init__(self):
        self._proxies = []
        self._whole = threading.Event()
        self._whole.set()
        self._cut_at = None

    def route(self, port):
        """Returns the port of a new proxy, which leads to this one."""
        proxy = _Proxy(self, port)
        self._proxies.append(proxy)
        threading.Thread(target=proxy.serve_forever, args=[0.1], daemon=True).start()
        return proxy.server_address[1]

    @property
    def address(self):
        return ",".join(f"127.0.0.1:{proxy.server_address[1]}" for proxy in self._proxies)

    @property
    def is_cut(self):
        return not self._whole.is_set()

    def cut_at_write(self, topic):
        """Cuts it as soon as a write to the topic is on its way, so that this write is among those that come late."""
        self._cut_at = topic

    def heal(self):
        self._cut_at = None
        self._whole.set()

    def carry(self, source, target, are_requests):
        """Passes on one direction of a connection, and then its end."""
        with suppress(OSError), source.makefile("rb") as frames:
            while frame := read_frame(frames):
                topic = self._cut_at
                if are_requests and topic and writes_to(frame, topic):
                    self._whole.clear()
                self._whole.wait()
                target.sendall(frame)
        self._whole.wait()
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.heal()
        for proxy in self._proxies:
            proxy.shutdown()
            proxy.server_close()


class _Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, network, target_port):
        super().__init__(("127.0.0.1", free_port()), None)
        self._network = network
        self._target_port = target_port

    def finish_request(self, request, client_address):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._target_port)) as broker:
            for each in request, broker:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers = threading.Thread(target=partial(self._network.carry, broker, request, are_requests=False))
            answers.start()
            self._network.carry(request, broker, are_requests=True)
            answers.join()
