"""A lean S3 client for benchmarks: requests are signed ahead, and sent over many connections."""

import hashlib
import hmac
import os
import random
import re
import select
import socket
import time
from collections.abc import Iterator
from urllib.parse import SplitResult, unquote

REGION = "us-east-1"
PATIENCE = 60  # seconds of silence before giving up
NOISE = memoryview(os.urandom(64 << 20))  # bodies start at random offsets, to defeat deduplication
SCRATCH = bytearray(1 << 20)
LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


def sign(url: SplitResult, method: str, path: str, query: str = "") -> dict[str, str]:
    """`query` must be in its canonical form."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    scope = f"{now[:8]}/{REGION}/s3/aws4_request"
    headers = {
        "host": url.netloc.rpartition("@")[2],
        "x-amz-content-sha256": "UNSIGNED-PAYLOAD",
        "x-amz-date": now,
    }
    names = ";".join(headers)
    lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
    digest = hashlib.sha256(f"{method}\n{path}\n{query}\n{lines}\n{names}\nUNSIGNED-PAYLOAD".encode())
    key = f"AWS4{unquote(url.password or '')}".encode()
    for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest.hexdigest()}"):
        key = hmac.digest(key, part.encode(), "sha256")
    return headers | {
        "authorization": f"AWS4-HMAC-SHA256 Credential={unquote(url.username or '')}/{scope}, "
        f"SignedHeaders={names}, Signature={key.hex()}"
    }


def signed_head(url: SplitResult, method: str, key: str, size: int) -> bytes:
    path = f"{url.path}/{key}"
    headers = sign(url, method, path) | ({"content-length": str(size)} if method == "PUT" else {})
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{method} {path} HTTP/1.1\r\n{lines}\r\n".encode()


def converse(
    sock: socket.socket, heads: Iterator[bytes], method: str, size: int, latencies: list[float]
) -> Iterator[int]:
    """Make requests one after another on one connection, yielding each event to wait for."""
    sending = size if method == "PUT" else 0
    for head in heads:
        began = time.perf_counter()
        offset = int(random.random() * (len(NOISE) - size))
        body = NOISE[offset : offset + sending]
        sent = sock.sendmsg((head, body)) - len(head)  # an idle socket always has room for a head
        while sent < sending:
            yield select.EPOLLOUT
            sent += sock.send(body[sent:])
        reply = b""
        while (end := reply.find(b"\r\n\r\n")) < 0:
            yield select.EPOLLIN
            if not (more := sock.recv(16384)):
                raise ConnectionError("closed without a reply")
            reply += more
        length = LENGTH.search(reply, 0, end)
        if reply[9:10] != b"2" or not length or (method == "GET" and int(length[1]) != size):
            raise ConnectionError(f"bad reply to {method}: {reply[:600]!r}")
        left = end + 4 + int(length[1]) - len(reply)
        while left > 0:
            yield select.EPOLLIN
            if not (count := sock.recv_into(SCRATCH)):
                raise ConnectionError("closed in the middle of a reply")
            left -= count
        latencies.append(time.perf_counter() - began)


def drive(url: SplitResult, heads: Iterator[bytes], method: str, size: int, width: int) -> list[float]:
    """Send every request, over `width` connections, and return their latencies."""
    latencies: list[float] = []
    open_now = {}
    with select.epoll() as poll:
        for _ in range(width):
            sock = socket.create_connection((url.hostname, url.port or 80), PATIENCE)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setblocking(False)
            poll.register(sock, select.EPOLLOUT)
            open_now[sock.fileno()] = sock, converse(sock, heads, method, size, latencies)
        while open_now:
            if not (events := poll.poll(PATIENCE)):
                raise TimeoutError(f"silent for {PATIENCE} s")
            for fd, happened in events:
                sock, steps = open_now[fd]
                if (wanted := next(steps, None)) is None:
                    del open_now[fd]
                    sock.close()
                elif wanted != happened:
                    poll.modify(fd, wanted)
    return latencies
