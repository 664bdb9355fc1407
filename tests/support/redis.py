"""Real Redis and Valkey servers on loopback, for tests and benchmarks: context managers with a `url`."""

import contextlib
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

HOST = "127.0.0.1"


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, what, seconds=60):
    """A server that does not answer counts as not yet."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(redis.RedisError):
            if condition():
                return
        time.sleep(0.02)
    raise TimeoutError(f"Waited {seconds} s for {what}.")


class Running:
    """Whatever `_begin` puts on `_stack` is ended on exit, or when it fails half way."""

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self._begin()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()


class RedisServer(Running):
    """`durable` syncs an append-only file on each write, so that `kill` and then `start` lose nothing."""

    def __init__(self, *settings, program="redis-server", durable=False, sentinel=False):
        self.settings = [*settings, *(["appendonly yes", "appendfsync always"] if durable else [])]
        self.program = program
        self.flags = ["--sentinel"] if sentinel else []

    @property
    def url(self):
        return f"redis://{HOST}:{self.port}/0"

    def client(self, **options):
        return redis.Redis(HOST, self.port, retry=Retry(NoBackoff(), 0), **options)

    def flush(self):
        self.admin.flushall()

    def start(self):
        with (self.folder / "log").open("w") as log:
            command = [self.program, self.folder / "server.conf", *self.flags]
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        wait_until(self._answers, f"{self.program} to start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _begin(self):
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="redis-")))
        self._stack.callback(lambda: hasattr(self, "process") and self.kill())
        for tries_left in (2, 1, 0):
            self.port = free_port()
            lines = [f"bind {HOST}", 'save ""', *self._listen(), *self.settings]
            (self.folder / "server.conf").write_text("\n".join(lines) + "\n")
            self.admin = self._stack.enter_context(self.client())
            try:
                return self.start()
            except RuntimeError:  # Something else may have taken the port meanwhile.
                if not tries_left:
                    raise
        return None

    def _listen(self):
        return [f"port {self.port}"]

    def _answers(self):
        # Its own word first, so that nothing is sent to another program on that port.
        log = (self.folder / "log").read_text()
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.program} ended:\n{log}")
        return ("Ready to accept" in log or "+monitor" in log) and self.admin.ping()


class TlsServer(RedisServer):
    """Speaks only TLS, under a certificate made for it, and wants a password."""

    password = "open/sesame@9"

    @property
    def url(self):
        login = quote(self.password, safe="")
        return f"rediss://:{login}@{HOST}:{self.port}/0?ssl_ca_certs={quote(str(self.folder))}/cert.pem"

    def client(self, **options):
        return super().client(
            ssl=True, ssl_ca_certs=self.folder / "cert.pem", password=self.password, **options
        )

    def _listen(self):
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
        subject = ["-subj", f"/CN={HOST}", "-addext", f"subjectAltName=IP:{HOST}"]
        subprocess.run(
            ["openssl", *request.split(), *subject], cwd=self.folder, check=True, capture_output=True
        )
        return [
            "port 0",
            f"tls-port {self.port}",
            "tls-cert-file cert.pem",
            "tls-key-file key.pem",
            "tls-auth-clients no",
            f"requirepass {self.password}",
        ]


class SentinelSet(Running):
    """A master, its replica and three sentinels."""

    service = "governor"

    @property
    def url(self):
        return f"redis+sentinel://{_hosts(self.sentinels)}/{self.service}/0"

    def flush(self):
        self.master.flush()

    def wait_for_replica(self):
        """Until it has every write made so far."""
        offset = self.master.admin.info("replication")["master_repl_offset"]

        def caught_up():
            state = self.replica.admin.info("replication")
            return state["master_link_status"] == "up" and state["slave_repl_offset"] >= offset

        wait_until(caught_up, "the replica")

    def fail_over(self):
        """Kill the master, and wait until every sentinel names the replica in its place."""
        self.master.kill()
        for sentinel in self.sentinels:  # Only now, so that a busy machine causes no failover of its own.
            sentinel.admin.sentinel_set(self.service, "down-after-milliseconds", 1000)
        self.master, self.replica = self.replica, self.master
        self._wait_for_sentinels(lambda state: state["port"] == self.master.port and not state["is_sdown"])

    def _begin(self):
        start = self._stack.enter_context
        self.master = start(RedisServer("repl-diskless-sync-delay 0"))
        self.replica = start(RedisServer(f"replicaof {HOST} {self.master.port}"))
        self.wait_for_replica()
        settings = [
            f"sentinel monitor {self.service} {HOST} {self.master.port} 2",
            f"sentinel failover-timeout {self.service} 3000",
        ]
        self.sentinels = [start(RedisServer(*settings, sentinel=True)) for _ in range(3)]
        self._wait_for_sentinels(lambda state: state["num-slaves"] and state["num-other-sentinels"] == 2)

    def _wait_for_sentinels(self, condition):
        for sentinel in self.sentinels:
            ask = sentinel.admin.sentinel_masters
            wait_until(lambda ask=ask: condition(ask()[self.service]), "the sentinels to agree")


class _ClusterNode(RedisServer):
    def _listen(self):
        self.bus_port = free_port()
        return [f"port {self.port}", "cluster-enabled yes", f"cluster-port {self.bus_port}"]


class Cluster(Running):
    """Three masters that share the slots."""

    @property
    def url(self):
        return f"redis+cluster://{_hosts(self.nodes)}"

    def client(self, **options):
        return redis.RedisCluster(HOST, self.nodes[0].port, **options)

    def flush(self):
        for node in self.nodes:
            node.flush()

    def _begin(self):
        self.nodes = [self._stack.enter_context(_ClusterNode()) for _ in range(3)]
        for place, node in enumerate(self.nodes):
            first, last = 16384 * place // 3, 16384 * (place + 1) // 3 - 1
            node.admin.execute_command("CLUSTER", "ADDSLOTSRANGE", first, last)
            node.admin.execute_command("CLUSTER", "SET-CONFIG-EPOCH", place + 1)
        for place, node in enumerate(self.nodes):
            for other in self.nodes[:place]:
                node.admin.execute_command("CLUSTER", "MEET", HOST, other.port, other.bus_port)
        self.wait_until_whole()

    def wait_until_whole(self):
        for node in self.nodes:
            wait_until(lambda node=node: node.admin.cluster("INFO")["cluster_state"] == "ok", "the cluster")


class Proxy(Running):
    """Passes TCP on to a server. It can let a request take effect and cut the connection before the reply."""

    def __init__(self, server):
        self.server = server
        self.requests = 0
        self.dropped = 0
        self.flowing = threading.Event()
        """Requests wait while it is cleared."""
        self.flowing.set()
        self._to_drop = []
        self._lock = threading.Lock()

    @property
    def url(self):
        return f"redis://{HOST}:{self.port}/0"

    def drop_reply(self, to=b"EVAL", times=1):
        """Lose the replies to the next requests that contain these bytes."""
        with self._lock:
            self._to_drop += [to] * times

    def _begin(self):
        listener = self._stack.enter_context(socket.create_server((HOST, 0)))
        self._stack.callback(_cut, listener)
        self.port = listener.getsockname()[1]
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection((HOST, self.server.port)) as server,
        ):
            for side in client, server:
                side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            lose = threading.Event()
            threading.Thread(target=self._reply, args=[server, client, lose], daemon=True).start()
            while request := client.recv(65536):
                with self._lock:
                    self.requests += 1
                    if self._to_drop and self._to_drop[0] in request and not lose.is_set():
                        del self._to_drop[0]
                        self.dropped += 1
                        lose.set()
                self.flowing.wait()
                server.sendall(request)
            _cut(server)

    def _reply(self, server, client, lose):
        with contextlib.suppress(OSError):
            while (reply := server.recv(65536)) and not lose.is_set():
                client.sendall(reply)
        _cut(client)


def _cut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _hosts(servers):
    return ",".join(f"{HOST}:{server.port}" for server in servers)
