"""This module tracks what each connection waits for and holds, and closes some when descriptors or memory run short.

A time-out alone would not do, since a client can connect again. So the connection that has waited longest for its
client makes room, and a new client always gets in.
"""

import asyncio
import logging
import math
import re
import resource
import socket
import struct
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any, NamedTuple, cast

from aiohttp import web

from longplay.serving.http.log_limit import OncePerMinute

log = logging.getLogger(__name__)
log.addFilter(OncePerMinute())

READ_BYTES = 16 * 1024
"""The most bytes read from a connection in a turn of the loop. One that holds no more counts as holding nothing."""
_TRANSFERS = 4
_SPARE = 160
"""The descriptors that are kept for Kafka, for files, and for connections that are being closed."""
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_END_OF_HEADERS = re.compile(rb"\n\r?\n")


class Limits(NamedTuple):
    connections: int = 4096
    """The most open connections. There are fewer if the process has too few descriptors."""
    held_bytes: int = 64 * 2**20
    """The most bytes of requests that are not whole or not yet begun, and of answers that are not yet read."""
    patience_s: float = 30.0
    """The time-out for a whole request, and for each piece of an answer to be read."""


class Connections:
    """This tracks the connections that wait for their client, each kind in the order in which they began to wait."""

    def __init__(self, limits: Limits) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        share = math.inf if descriptors == resource.RLIM_INFINITY else max(descriptors - _SPARE, descriptors // 2)
        self._limits = limits
        self._most = min(limits.connections, share)
        self.unfinished: OrderedDict[Connection, float] = OrderedDict()
        """The connections that are in the middle of a request or an answer, and since when."""
        self.idle: OrderedDict[Connection, float] = OrderedDict()
        self.buffer = memoryview(bytearray(READ_BYTES))
        self.transfers = asyncio.Semaphore(_TRANSFERS)
        self._open: set[Connection] = set()
        self._holding: OrderedDict[Connection, int] = OrderedDict()
        self._held_bytes = 0
        self._was_crowded = False

    def add(self, connection: "Connection") -> None:
        self._open.add(connection)
        if len(self._open) > self._most:
            self._was_crowded = True  # logged later: under a flood, even a filtered line costs too much
            self.close_longest_waiting()

    def remove(self, connection: "Connection") -> None:
        self._open.discard(connection)
        self.unfinished.pop(connection, None)
        self.idle.pop(connection, None)
        self.hold(connection, 0)

    def hold(self, connection: "Connection", size: int) -> None:
        """Notes how many bytes a connection holds. While all hold too many, it closes those that have held longest."""
        if size <= READ_BYTES:
            self._held_bytes -= self._holding.pop(connection, 0)
            return
        self._held_bytes += size - self._holding.get(connection, 0)
        self._holding[connection] = size
        while self._held_bytes > self._limits.held_bytes:
            log.warning(
                "Unfinished requests and unread answers hold %d MB, so the oldest are closed. Look for a client that"
                " stalls.",
                self._limits.held_bytes // 2**20,
            )
            next(iter(self._holding)).close()

    def close_longest_waiting(self) -> bool:
        """Closes one of the more numerous kind, so that a flood of one spares the other. Returns whether it did."""
        waiting = max(self.unfinished, self.idle, key=len)
        if waiting:
            next(iter(waiting)).close()
            return True
        return False

    def close_all(self) -> None:
        for connection in list(self._open):
            connection.close()

    def report(self) -> None:
        if self._was_crowded:
            self._was_crowded = False
            log.warning(
                "There are %d connections, so those that have waited longest for their client are closed. Look for a"
                " client that leaves connections open.",
                self._most,
            )

    def close_overdue(self) -> None:
        began_by_s = time.monotonic() - self._limits.patience_s
        while self.unfinished and next(iter(self.unfinished.values())) < began_by_s:
            message = "A client did not finish its request, or read its answer, in %g s. Its connection is closed."
            log.warning(message, self._limits.patience_s)
            next(iter(self.unfinished)).close()


class Connection(asyncio.BufferedProtocol):
    """A connection sits between a socket and aiohttp, and tells `Connections` what it waits for and how much it holds.

    Until its first headers are whole it is a bare socket, which costs a fraction of the time to open and to close.
    """

    def __init__(
        self, client: socket.socket, new_http: Callable[[], asyncio.Protocol], connections: Connections
    ) -> None:
        self._new_http = new_http
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._bare: socket.socket | None = client
        self._transport: asyncio.Transport | None = None
        self._queued: asyncio.Task[Any] | None = None
        self._first_bytes = b""
        self._received_bytes = 0
        self._unsent_bytes = 0
        self._kept_bytes = 0
        self._receiving = True
        self._handling = False
        self._closed = False

    def start(self) -> None:
        assert self._bare
        self._bare.setblocking(False)
        self._loop.add_reader(self._bare.fileno(), self._read_headers, self._bare)
        self._update()
        self._connections.add(self)

    def _read_headers(self, client: socket.socket) -> None:
        """Reads from the bare socket, and hands it to aiohttp once the headers are whole, too long, or not HTTP."""
        try:
            data = client.recv(READ_BYTES - len(self._first_bytes))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
            return
        self._first_bytes += data
        is_long = len(self._first_bytes) == READ_BYTES
        is_http = self._first_bytes[:1].isupper()
        if is_long or not is_http or _END_OF_HEADERS.search(self._first_bytes):
            self._loop.remove_reader(client.fileno())
            self._opening = self._loop.create_task(self._open(is_long))

    async def _open(self, is_long: bool) -> None:
        async with self.transferring() if is_long else nullcontext():
            client = self._bare
            self._bare = None
            if client:
                await self._loop.connect_accepted_socket(lambda: self, client)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._http = self._new_http()
        self._transport.set_write_buffer_limits(0)  # so that `pause_writing` tells of every answer that is not read
        self._http.connection_made(transport)
        if self._closed:
            self._transport.abort()
        else:
            data = self._first_bytes
            self._first_bytes = b""
            self._receive(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._mark_closed()
        self._http.connection_lost(error)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._connections.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._receive(bytes(self._connections.buffer[:nbytes]))

    def _receive(self, data: bytes) -> None:
        self._received_bytes += len(data)
        self._receiving = self._receiving or not self._handling
        self._http.data_received(data)
        self._update()

    def pause_writing(self) -> None:
        assert self._transport
        self._unsent_bytes = self._transport.get_write_buffer_size()
        self._http.pause_writing()
        self._update()

    def resume_writing(self) -> None:
        self._unsent_bytes = 0
        self._http.resume_writing()
        self._update()

    def begin(self, request: web.Request) -> None:
        """Notes that a handler has taken a request, whose body may still be on its way."""

        def received() -> None:
            # The body is now the handler's. What is left came after it, from a client that pipelines its requests.
            self._received_bytes = max(self._received_bytes - request.content.total_bytes - READ_BYTES, 0)
            self._receiving = False
            self._update()

        self._handling = True
        self._receiving = True
        if request.content.is_eof():
            received()
        else:
            request.content.on_eof(received)
            self._update()

    def end(self) -> None:
        """Notes that the handler has returned."""
        self._handling = False
        self._update()

    def keep(self, size: int) -> None:
        """Notes how much memory the answer ties up until the client has read it."""
        self._kept_bytes = size
        self._update()

    @asynccontextmanager
    async def transferring(self) -> AsyncIterator[None]:
        """Waits for a turn to move a long body or answer. Few do so at a time, so that the loop stays responsive."""
        if self._closed:
            raise asyncio.CancelledError
        self._queued = asyncio.current_task()
        try:
            async with self._connections.transfers:
                self._queued = None
                yield
        finally:
            self._queued = None

    def close(self) -> None:
        self._mark_closed()
        if self._bare:
            self._loop.remove_reader(self._bare.fileno())
            self._bare.close()
            self._bare = None
        elif self._transport:
            if self._unsent_bytes:  # or the kernel would go on holding its part of the answer
                with suppress(OSError):
                    client = self._transport.get_extra_info("socket")
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self._transport.abort()

    def _mark_closed(self) -> None:
        self._closed = True
        self._connections.remove(self)
        if self._queued:
            self._queued.cancel()

    def _update(self) -> None:
        """Files this connection as unfinished, as idle, or as neither while it waits only for its handler."""
        if self._closed:
            return
        connections = self._connections
        connections.idle.pop(self, None)
        if self._receiving or self._unsent_bytes:
            connections.unfinished.setdefault(self, time.monotonic())
        else:
            connections.unfinished.pop(self, None)
            if not self._handling:
                connections.idle[self] = time.monotonic()
        connections.hold(self, self._received_bytes + self._unsent_bytes + self._kept_bytes)
