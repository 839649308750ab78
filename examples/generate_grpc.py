"""Streams a reply over gRPC.

pip install grpcio grpcio-tools
python examples/generate_grpc.py [HOST:PORT]
"""

import os
import sys
from pathlib import Path

import grpc

sys.path.append(str(Path(__file__).parents[1] / "proto"))
messages, services = grpc.protos_and_services("inference.proto")

request = messages.GenerateRequest(
    chat={"messages": [{"role": "user", "content": "What is 47 + 38?"}], "enable_thinking": True},
    sampling={"temperature": 0, "max_tokens": 1000},
)
key = os.environ.get("MEKONG_API_KEY")
metadata = [("authorization", f"Bearer {key}")] if key else []

with grpc.insecure_channel(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051") as channel:
    for response in services.InferenceStub(channel).Generate(request, metadata=metadata):
        print(response.reasoning, end="", file=sys.stderr, flush=True)
        print(response.text, end="", flush=True)
print(f"\n{response.usage.completion_tokens} tokens; finish reason: {response.finish_reason}")
