#!/usr/bin/env bash
# A worker for `mekong serve --worker-program`. NCCL lets ranks share a GPU if it takes them for different hosts.
export NCCL_HOSTID=worker$$ NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1
exec "${MEKONG_BIN:-$(dirname "$0")/../../build/bin}/mekong-worker" "$@"
