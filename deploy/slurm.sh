#!/usr/bin/env bash
# Serves one model across the nodes of a Slurm job, with a worker for each GPU.
#
#   sbatch --nodes 2 --gpus-per-node 8 slurm.sh --model MODEL [flags of mekong serve]
#
#   MEKONG_BIN                the programs' folder (default: PATH)
#   MEKONG_WORKERS_PER_NODE   default: the node's GPUs, else 1
#   MEKONG_WORKER_PORT        default: 50052
#
# `scancel --batch --signal TERM JOB` drains it, and so does the approach of the job's time limit.
#SBATCH --job-name mekong
#SBATCH --exclusive
#SBATCH --signal B:TERM@90
set -euo pipefail

bin=${MEKONG_BIN:+$MEKONG_BIN/}
workers=${MEKONG_WORKERS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
port=${MEKONG_WORKER_PORT:-50052}
nodes=${SLURM_JOB_NUM_NODES:?start this script with sbatch}
address=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
: "${MEKONG_CLUSTER_TOKEN:=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')}"
export MEKONG_CLUSTER_TOKEN

"${bin}mekong" serve --tp $((nodes * workers)) --local-workers 0 --worker-host 0.0.0.0 --worker-port "$port" "$@" &
coordinator=$!
srun --ntasks "$nodes" --ntasks-per-node 1 --cpu-bind none --export ALL --kill-on-bad-exit \
  "${bin}mekong-worker" --coordinator "$address:$port" --processes "$workers" &
launcher=$!

# The coordinator goes first, since it needs the workers while it drains.
stop_all() {
  trap '' TERM
  local process
  for process in "$coordinator" "$launcher"; do
    kill "$process" 2>/dev/null || true
    wait "$process" || true
  done
}
trap stop_all EXIT
trap 'exit 0' TERM
wait -n
