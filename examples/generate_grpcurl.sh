#!/usr/bin/env bash
# Asks for the server's health, its model and a reply. Reflection supplies the types.
#
#   examples/generate_grpcurl.sh [HOST:PORT]
set -euo pipefail
server=${1:-127.0.0.1:50051}

grpcurl -plaintext "$server" grpc.health.v1.Health/Check
grpcurl -plaintext "$server" mekong.v1.Inference/GetModelInfo
grpcurl -plaintext -d '{
  "chat": {"messages": [{"role": "user", "content": "What is 47 + 38?"}]},
  "sampling": {"temperature": 0, "max_tokens": 100}
}' "$server" mekong.v1.Inference/Generate
