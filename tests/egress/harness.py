"""Loopback servers, a resolver that knows only them, and a stand-in for the keeper."""

import json
import socket
import ssl
import struct
import threading
from contextlib import contextmanager, suppress
from unittest import mock

import h11
import trio

from cavetrio.egress import PROXY_ADDRESS, CallEgress, Egress, dial
from cavetrio.egress.authority import Authority
from cavetrio.policy.language.model import Destination
from tests.egress.proxy_loops import PROXY_LOOP, settle

SECRET = "sk-live/9f8e+7d6c5b4a=3210"
BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)
SERVER_CA = Authority()


def named(port, host="api.test", **limits):
    return Destination(host, port, private=True, **limits)


def dns_query(name, kind=1):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return struct.pack("!6H", 7, 0x0100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, kind, 1)


def client_hello(name):
    outgoing = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


async def read_all(stream):
    return b"".join([chunk async for chunk in stream])


async def read_until(stream, end=b"\r\n\r\n", size=1):
    """With a larger `size`, nothing may follow the end."""
    data = b""
    while not data.endswith(end):
        piece = await stream.receive_some(size)
        assert piece, data
        data += piece
    return data


async def echo(stream):
    async for chunk in stream:
        await stream.send_all(chunk)


async def read_message(stream, http):
    """The head and body of the next request or final response; None for the head at the end."""
    head, body = None, b""
    while not isinstance(event := http.next_event(), h11.EndOfMessage | h11.ConnectionClosed):
        if event is h11.NEED_DATA:
            if http.they_are_waiting_for_100_continue:
                await stream.send_all(http.send(h11.InformationalResponse(status_code=100, headers=[])))
            http.receive_data(await stream.receive_some())
        elif isinstance(event, h11.Data):
            body += event.data
        else:
            head = event
    return head, body


async def ask(stream, target="/", host="api.test", method="GET", headers=()):
    """One request on a connection that stays open; returns the status and the body."""
    http = h11.Connection(h11.CLIENT)
    request = h11.Request(method=method, target=target, headers=[("Host", host), *headers])
    await stream.send_all(http.send(request) + http.send(h11.EndOfMessage()))
    response, body = await read_message(stream, http)
    return response.status_code, body


class Site:
    """An HTTP server that records each request and echoes it as JSON."""

    def __init__(self):
        self.requests = []
        self.connections = 0

    async def __call__(self, stream):
        self.connections += 1
        http = h11.Connection(h11.SERVER)
        while (message := await read_message(stream, http))[0]:
            request, body = message
            seen = {name.decode(): value.decode() for name, value in request.headers}
            seen |= {"method": request.method.decode(), "target": request.target.decode()}
            self.requests.append(seen | {"body": body})
            answer = json.dumps(seen).encode()
            head = h11.Response(status_code=200, headers=[("Content-Length", str(len(answer)))])
            await stream.send_all(b"".join(map(http.send, [head, h11.Data(answer), h11.EndOfMessage()])))
            if http.our_state is not h11.DONE:
                return
            http.start_next_cycle()


def replying(*pieces):
    """A server that reads one head, sends these pieces apart from each other, and closes."""

    async def handler(stream):
        await read_until(stream)
        for piece in pieces:
            await stream.send_all(piece)
            await settle()

    return handler


class Resolver:
    """Names under .test are loopback; no other resolves."""

    def __init__(self):
        self.asked = []
        self.addresses = ["127.0.0.1"]
        self.has_ended = threading.Event()

    def __call__(self, host):
        self.asked.append(host)
        if host.endswith("slow.test"):
            self.has_ended.wait(60)
        if not host.endswith(".test"):
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return tuple(self.addresses)


class World:
    def __init__(self, nursery, folder):
        self.nursery = nursery
        self.folder = folder
        self.resolver = Resolver()
        self.roots = folder / "roots.pem"
        self.roots.write_bytes(SERVER_CA.certificate)

    @contextmanager
    def resolving(self):
        """Meanwhile, this process's proxy looks up no real name."""
        with mock.patch.object(dial, "look_up", self.resolver):
            try:
                yield self
            finally:
                self.resolver.has_ended.set()

    async def listen(self, handler, tls=None):
        """Serves on a new loopback port; `tls` is a context, or the name on the certificate."""
        context = SERVER_CA.context_for(tls) if isinstance(tls, str) else tls

        async def serve(stream):
            if context:
                stream = trio.SSLStream(stream, context, server_side=True, https_compatible=True)
            with suppress(*BROKEN, h11.RemoteProtocolError):  # a request that the proxy broke off
                await handler(stream)

        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await self.nursery.start(trio.serve_listeners, serve, listeners)
        return listeners[0].socket.getsockname()[1]

    async def call(self, *destinations, credentials=(), **environment):
        environment = {"SSL_CERT_FILE": str(self.roots)} | environment
        egress = Egress(destinations, credentials, environment)
        return await Call(self, egress, {each.name: SECRET for each in credentials}).start()


async def proxy_world(nursery, tmp_path, caplog):
    """A fixture, for tests of the proxy alone."""
    with World(nursery, tmp_path).resolving() as world:
        yield world
    assert not caplog.get_records("call")  # the proxy logs only what it did not expect


class Call:
    def __init__(self, world, egress, secrets):
        self.world = world
        self.egress = egress
        self.denials = []
        self.connections = []
        self.proxy = CallEgress(
            egress,
            secrets,
            lambda *denial: self.denials.append(denial),
            lambda *to: self.connections.append(to),
        )
        self.scopes = []

    async def start(self):
        async def serve(stream):
            with trio.CancelScope() as scope:
                self.scopes.append(scope)
                await PROXY_LOOP.get().run(self.proxy.serve, socket.socket(fileno=stream.socket.detach()))

        self.port = await self.world.listen(serve)
        return self

    def cancel(self):
        for scope in self.scopes:
            scope.cancel()

    @property
    def denied(self):
        return [target for _, target, _ in self.denials]

    async def raw(self, data):
        sock = trio.socket.socket()
        stream = trio.SocketStream(sock)
        self.world.nursery.start_soon(_close_at_end, sock)
        await sock.connect(("127.0.0.1", self.port))
        await stream.send_all(data)
        return stream

    async def dial(self, address, port, data=b""):
        return await self.raw(f"{address} {port}\n".encode() + data)

    async def to_proxy(self, data=b""):
        return await self.dial(*PROXY_ADDRESS, data)

    def stand_in(self, name):
        return socket.inet_ntoa(self.proxy.answer_dns(dns_query(name))[-4:])

    async def direct(self, name, port):
        return await self.dial(self.stand_in(name), port)

    async def connect(self, name, port, early=b""):
        """The stream and the head of the answer to CONNECT."""
        stream = await self.to_proxy(f"CONNECT {name}:{port} HTTP/1.1\r\nHost: x\r\n\r\n".encode() + early)
        return stream, await read_until(stream)

    async def tunnel(self, name, port):
        stream, head = await self.connect(name, port)
        assert head.startswith(b"HTTP/1.1 200 "), head
        return stream

    def secure(self, stream, name="api.test"):
        context = ssl.create_default_context(cadata=self.egress.trust.bundle.decode())
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return trio.SSLStream(stream, context, server_hostname=name)

    async def https(self, port, name="api.test"):
        return self.secure(await self.tunnel(name, port), name)


async def _close_at_end(sock):
    with sock:
        await trio.sleep_forever()
