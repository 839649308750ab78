"""What the tests of the fronts ask the demo model, and how they read the server's state."""

import json
import socket

from tests.support.cluster import metrics

SUM = "What is 47 + 38?"
WEATHER = "What is the weather in Hanoi and Lima?"


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


SMALL = {"type": "integer", "minimum": 0, "maximum": 99}
TOOLS = [tool("get_weather", city={"type": "string"}), tool("add", a=SMALL, b=SMALL)]
GRPC_TOOLS = [{"name": t["function"]["name"], "parameters": json.dumps(t["function"]["parameters"])} for t in TOOLS]


def open_requests(server):
    series = metrics(server)
    return series["vllm:num_requests_running"] + series["vllm:num_requests_waiting"]


def connect(server, receive_buffer=None):
    """A raw connection to the HTTP port."""
    host, port = server.http_address.split(":")
    connection = socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.settimeout(60)
    connection.connect((host, int(port)))
    return connection


def post(path, body):
    """The bytes of a request after which the server closes the connection."""
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


def read_all(connection):
    with connection, connection.makefile("rb") as file:
        return file.read()
