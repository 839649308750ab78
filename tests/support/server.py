"""Starts `mekong serve` for a test, and talks to it.

    with Server("--model", "demo", "--tp", 2) as server:
        reply = server.generate(tokens=[1, 2, 3], max_tokens=8, temperature=0, logprobs=0)
        reply.token_ids, reply.text, reply.logprobs[0].logprob, reply.usage.cached_tokens

It needs only grpcio and protobuf: the message classes come from the server's reflection.
"""

import contextlib
import functools
import os
import re
import signal
import subprocess
import tempfile
import time
import types
from pathlib import Path

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, wrappers_pb2

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("MEKONG_BIN", ROOT / "build" / "bin")).resolve()
MEKONG = BIN / "mekong"
SANITIZED = "MEKONG_SANITIZER" in os.environ  # then memory use is mostly the sanitizer's own
SERVICE = "mekong.v1.Inference"


def user(content):
    return {"role": "user", "content": content}


def _field(number, data):
    """A length-delimited protobuf field of under 128 bytes."""
    return bytes([number << 3 | 2, len(data)]) + data


@functools.cache
def _describe(serialized_file):
    """Cached, since messages compare equal only if they are of the very same class."""
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(serialized_file)
    return pool.FindServiceByName(SERVICE)


def _reflect(channel):
    """Returns the service's descriptor."""
    # Declares only the path through ServerReflectionResponse that leads to the file.
    wrapper = descriptor_pb2.FileDescriptorProto(name="reflection.proto")
    field = descriptor_pb2.FieldDescriptorProto
    wrapper.message_type.add(name="Response").field.add(name="files", number=4, type=field.TYPE_BYTES)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(wrapper)
    response = message_factory.GetMessageClass(pool.FindMessageTypeByName("Response"))
    ask = channel.stream_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
    (answer,) = ask(iter([_field(4, SERVICE.encode())]), timeout=30)
    return _describe(wrappers_pb2.BytesValue.FromString(response.FromString(answer).files).value)


class Client:
    """A connection to a server. `pb` holds the message classes and `stub` the methods."""

    def __init__(self, address, api_key=None, root_certificate=None, options=()):
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 500),
            *options,
        ]
        if root_certificate:
            credentials = grpc.ssl_channel_credentials(Path(root_certificate).read_bytes())
            self.channel = grpc.secure_channel(address, credentials, options)
        else:
            self.channel = grpc.insecure_channel(address, options)
        self.metadata = [("authorization", f"Bearer {api_key}")] if api_key else []

    @functools.cached_property
    def _service(self):
        return _reflect(self.channel)

    @functools.cached_property
    def pb(self):
        messages = self._service.file.message_types_by_name
        return types.SimpleNamespace(**{name: message_factory.GetMessageClass(messages[name]) for name in messages})

    @functools.cached_property
    def stub(self):
        def bind(method):
            kind = self.channel.unary_stream if method.name == "Generate" else self.channel.unary_unary
            response = getattr(self.pb, method.output_type.name)
            call = kind(f"/{SERVICE}/{method.name}", lambda request: request.SerializeToString(), response.FromString)
            return functools.partial(call, metadata=self.metadata)

        return types.SimpleNamespace(**{method.name: bind(method) for method in self._service.methods})

    def healthy(self, service="", timeout=5):
        """Whether grpc.health.v1 says SERVING. The service "live" is liveness."""
        check = self.channel.unary_unary("/grpc.health.v1.Health/Check")
        try:
            return wrappers_pb2.Int32Value.FromString(check(_field(1, service.encode()), timeout=timeout)).value == 1
        except grpc.RpcError:
            return False

    def request(self, ask=None, *, tokens=None, **fields):
        """A GenerateRequest. `ask` is one user message; `fields` are its own, its Sampling's or its Chat's."""
        if ask is not None:
            fields["messages"] = [user(ask)]
        if tokens is not None:
            fields["tokens"] = {"ids": tokens}
        for part, message in ("sampling", self.pb.Sampling), ("chat", self.pb.Chat):
            for name in fields.keys() & set(message.DESCRIPTOR.fields_by_name):
                fields.setdefault(part, {})[name] = fields.pop(name)
        return self.pb.GenerateRequest(**fields)

    def stream(self, *args, timeout=300, **fields):
        """The call: an iterator of GenerateResponse, with cancel(). Arguments as for `request`."""
        return self.stub.Generate(self.request(*args, **fields), timeout=timeout)

    def join(self, messages):
        """Merges a stream into one GenerateResponse for each choice. The last to end has the usage."""
        replies = {}
        for message in messages:
            reply = replies.setdefault(message.choice, self.pb.GenerateResponse())
            text, reasoning, calls = reply.text + message.text, reply.reasoning + message.reasoning, []
            reply.MergeFrom(message)
            reply.text, reply.reasoning = text, reasoning
            for piece in reply.tool_calls:
                if piece.index < len(calls):
                    calls[piece.index].arguments += piece.arguments
                else:
                    calls.append(self.pb.ToolCall.FromString(piece.SerializeToString()))
            del reply.tool_calls[:]
            reply.tool_calls.extend(calls)
        return [replies[choice] for choice in sorted(replies)]

    def generate(self, *args, **fields):
        """The whole reply as one GenerateResponse. For n > 1, use join(stream(...))."""
        (reply,) = self.join(self.stream(*args, **fields))
        return reply

    def tokenize(self, text):
        return list(self.stub.Tokenize(self.pb.TokenizeRequest(text=text)).token_ids)

    def info(self):
        return self.stub.GetModelInfo(self.pb.GetModelInfoRequest())


class Server(Client):
    """A `mekong serve` on free ports. With wait=False it is returned once it listens, before it is ready.

    `env` adds to the environment; its MEKONG_API_KEY is the client's too. `program` replaces build/bin/mekong.
    """

    def __init__(self, *arguments, env=None, program=MEKONG, wait=True, timeout=300, root_certificate=None):
        command = [str(word) for word in (program, "serve", *arguments)]
        for flag in "--grpc-port", "--http-port":
            if flag not in command:
                command += [flag, "0"]
        env = {**os.environ, **(env or {})}
        self.channel = None
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed by close()
        self.process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, start_new_session=True
        )
        try:
            pattern = re.compile(r"^mekong (?:listening|ready) grpc=(\S+) http=(\S*) workers=(\S*)\n", re.MULTILINE)
            line = self._await(lambda: pattern.search(self.log()), timeout)
            self.grpc_address, self.http_address, self.worker_address = line.groups()
            self.url = f"{'https' if root_certificate else 'http'}://{self.http_address}"
            super().__init__(self.grpc_address, env.get("MEKONG_API_KEY"), root_certificate)
            if wait:
                self.await_ready(timeout)
        except BaseException:
            self.close()
            raise

    def _await(self, condition, timeout):
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            if self.process.poll() is not None:
                raise RuntimeError(f"the server exited with {self.process.returncode}:\n{self.log()}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"the server is not ready after {timeout} s:\n{self.log()}")
            time.sleep(0.02)
        return result

    def await_ready(self, timeout=300):
        self._await(self.healthy, timeout)

    def log(self):
        """Its standard output and error so far."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def close(self):
        """Kills the server and its workers."""
        if self.channel:
            self.channel.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._log.close()

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        if error_type:
            print(self.log())
        self.close()
