"""Times each list of the API on a node with many connections, sessions and channels.

Usage: python3 tests/scale/lists.py target/release/ferrypost
"""

import base64
import http.client
import json
import os
import re
import resource
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONNECTIONS, SESSIONS, CHANNELS = 15_000, 100_000, 10_000
WAVE = 1000
TRIES = 10
CONFIG = """
data_dir = "data"
listeners = [
    { protocol = "mqtt", bind = "127.0.0.1:0" },
    { protocol = "http", bind = "127.0.0.1:0" },
]
limits = { max_sessions_per_user = 200000, max_subscriptions_per_user = 200000 }
anonymous = { subscribe = ["#"] }
users.ada = { password = "s3cret", admin = true, publish = ["#"] }
users.bob = {}
"""
PATHS = [
    "/api/status",
    "/api/channels",
    "/api/channels?offset=5000&limit=1000",
    "/api/channels/c9999",
    "/api/backlogs",
    "/api/backlogs?search=c99",
    "/api/clients",
    "/api/clients?search=99",
    "/api/sessions?offset=99000",
    "/api/sessions?search=99",
    "/api/subscriptions?search=99",
    "/api/explain?topic=t/7&user=ada",
    "/metrics",
]


def packet(first_byte: int, body: bytes) -> bytes:
    return bytes([first_byte, len(body)]) + body


def text(value: str) -> bytes:
    return struct.pack(">H", len(value)) + value.encode()


def open_sessions(port: int, numbers: range) -> list[socket.socket]:
    """Persistent MQTT 3.1.1 sessions, each with one subscription."""
    clients = []
    for number in numbers:
        client = socket.create_connection(("127.0.0.1", port))
        # Closing then frees the port at once.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connect = packet(0x10, text("MQTT") + b"\4\0\0\0" + text(f"device-{number}"))
        client.sendall(connect + packet(0x82, b"\0\1" + text(f"t/{number}") + b"\1"))
        clients.append(client)
    for client in clients:
        assert client.recv(9, socket.MSG_WAITALL) == b"\x20\2\0\0\x90\3\0\1\1"
    return clients


def request(port: int, path: str, body: object = None) -> bytes:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    headers = {
        "authorization": "Basic " + base64.b64encode(b"ada:s3cret").decode(),
        "content-type": "application/json",
    }
    if body is None:
        connection.request("GET", path, headers=headers)
    else:
        method = "POST" if "send" in path else "PUT"
        connection.request(method, path, json.dumps(body), headers)
    response = connection.getresponse()
    reply = response.read()
    assert response.status < 300, reply
    return reply


def time_ms(port: int, path: str, body: object = None) -> float:
    start = time.perf_counter()
    request(port, path, body)
    return (time.perf_counter() - start) * 1000


def processor_ms(process_id: int) -> float:
    fields = Path(f"/proc/{process_id}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) * 1000 / os.sysconf("SC_CLK_TCK")


def measure(process_id: int, mqtt_port: int, http_port: int) -> None:
    connected = []
    for first in range(0, SESSIONS, WAVE):
        clients = open_sessions(mqtt_port, range(first, first + WAVE))
        if first >= SESSIONS - CONNECTIONS:
            connected += clients
        else:
            for client in clients:
                client.close()
    for first in range(0, CHANNELS, 10):
        names = [f"c{number}" for number in range(first, first + 10)]
        messages = [{"topic": name, "to": ["bob"], "payload": "m"} for name in names]
        request(http_port, "/api/send/batch", {"messages": messages})
    status = json.loads(request(http_port, "/api/status"))
    print({key: status[key] for key in ("clients", "sessions", "channels", "pending")})
    for path in PATHS:
        before = processor_ms(process_id)
        slowest = max(time_ms(http_port, path) for _ in range(TRIES))
        mean = (processor_ms(process_id) - before) / TRIES
        print(f"{slowest:6.0f} ms at worst, {mean:3.0f} ms of CPU  GET {path}")
    print(f"{time_ms(http_port, '/api/channels/new', {}):6.0f} ms  PUT a channel")


def main() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    channel = 'channels.c{} = {{ senders = ["ada"], receivers = ["ada", "bob"] }}\n'
    with tempfile.TemporaryDirectory(dir="target") as directory:
        config, log = Path(directory, "ferrypost.toml"), Path(directory, "log")
        config.write_text(CONFIG + "".join(map(channel.format, range(CHANNELS))))
        command = [sys.argv[1], "serve", "-c", str(config)]
        with log.open("w") as output, subprocess.Popen(command, stderr=output) as node:
            try:
                while " ready " not in log.read_text():
                    assert node.poll() is None, log.read_text()
                    time.sleep(0.1)
                ports = re.findall(r"address=127.0.0.1:(\d+)", log.read_text())
                measure(node.pid, int(ports[0]), int(ports[1]))
            finally:
                node.kill()


if __name__ == "__main__":
    main()
