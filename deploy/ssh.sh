#!/usr/bin/env bash
# Serves one model across hosts that are reached by SSH, until it is interrupted.
#
#   ssh.sh HOSTFILE --model MODEL [flags of mekong serve]
#
# HOSTFILE has a line `HOST [WORKERS]` for each host. The first also runs the coordinator.
#
#   MEKONG_BIN           the programs' folder on the hosts (default: their PATH)
#   MEKONG_SSH           the command that reaches a host (default: ssh)
#   MEKONG_COORDINATOR   HOST:PORT at which the others reach the first (default: its name, port 50052)
#
# NCCL_*, UCX_*, UCC_*, HF_*, MEKONG_API_KEY and MEKONG_CLUSTER_TOKEN are passed on to every host.
set -euo pipefail

fail() {
  echo "ssh.sh: $*" >&2
  exit 1
}

if [[ $# -lt 2 ]]; then
  sed -n '2,12s/^# \?//p' "$0" >&2
  exit 2
fi
[[ -r $1 ]] || fail "cannot read $1"
hosts=() counts=() ranks=0
while read -r host count; do
  [[ -n $host ]] || continue
  count=${count#slots=}
  [[ $host != -* && ${count:=1} =~ ^[1-9][0-9]*$ ]] || fail "$1: '$host $count' is not HOST [WORKERS]"
  hosts+=("$host") counts+=("$count") ranks=$((ranks + count))
done < <(sed -e $'1s/^\xef\xbb\xbf//' -e 's/[#\r].*//' -- "$1" && echo)
((ranks > 0)) || fail "$1 names no host"
shift
serve_flags=("$@")

bin=${MEKONG_BIN:+$MEKONG_BIN/}
coordinator=${MEKONG_COORDINATOR:-${hosts[0]#*@}:50052}
read -ra ssh <<<"${MEKONG_SSH:-ssh} -T -o BatchMode=yes -o ConnectTimeout=10 -o ServerAliveInterval=25"
: "${MEKONG_CLUSTER_TOKEN:=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')}"

# Goes to the host's bash on standard input, which keeps secrets out of arguments. The program is stopped when
# that input ends or is silent for a minute, so none outlives this script, however it ends.
remote_script() {
  local name
  echo "{"
  for name in "${!NCCL_@}" "${!UCX_@}" "${!UCC_@}" "${!HF_@}" "${!MEKONG_API_KEY@}" MEKONG_CLUSTER_TOKEN; do
    printf 'export %s=%q\n' "$name" "${!name}"
  done
  printf '%q ' "$@"
  # shellcheck disable=SC2016
  echo '& program=$!
    { while read -rt 60; do :; done; kill "$program"; } <&0 &>/dev/null &
    wait "$program"; status=$?; kill $! 2>/dev/null; exit "$status"; }'
}

sessions=() lifelines=()

# start INDEX: its ssh becomes sessions[INDEX], and reads from the descriptor lifelines[INDEX].
start() {
  local index=$1 command lifeline first_rank=0 other
  for ((other = 0; other < index; ++other)); do first_rank=$((first_rank + counts[other])); done
  if ((index == 0)); then
    command=("${bin}mekong" serve --tp "$ranks" --local-workers "${counts[0]}" --worker-host 0.0.0.0
      --worker-port "${coordinator##*:}" "${serve_flags[@]}")
  else
    command=("${bin}mekong-worker" --coordinator "$coordinator" --processes "${counts[index]}" --rank "$first_rank")
  fi
  exec {lifeline}> >(
    trap '' INT TERM
    for other in "${lifelines[@]}"; do exec {other}>&-; done
    exec "${ssh[@]}" "${hosts[index]}" bash
  )
  sessions[index]=$! lifelines[index]=$lifeline
  remote_script "${command[@]}" >&"$lifeline"
}

hang_up() {
  local lifeline=${lifelines[$1]}
  exec {lifeline}>&-
  unset "lifelines[$1]"
}

is_running() { kill -0 "${sessions[$1]}" 2>/dev/null; }

keep_alive() {
  local lifeline
  for lifeline in "${lifelines[@]}"; do echo 2>/dev/null 1>&"$lifeline" || true; done
  sleep 0.2 || true
}

# The coordinator goes first, since it needs the workers while it drains.
stop_all() {
  local index
  trap 'exit 130' INT TERM
  [[ ! -v lifelines[0] ]] || hang_up 0
  while is_running 0; do keep_alive; done
  for index in "${!lifelines[@]}"; do hang_up "$index"; done
  for index in "${!sessions[@]}"; do
    while is_running "$index"; do keep_alive; done
  done
}

for host in "${hosts[@]}"; do
  "${ssh[@]}" "$host" bash <<<"$(printf 'command -v %q' "${bin}mekong-worker")" >/dev/null ||
    fail "cannot run ${bin}mekong-worker on $host"
done

trap '' PIPE
trap 'exit 0' INT TERM
trap stop_all EXIT
for index in "${!hosts[@]}"; do start "$index"; done

while true; do
  keep_alive
  for index in "${!hosts[@]}"; do
    ! is_running "$index" || continue
    wait "${sessions[index]}" && status=0 || status=$?
    hang_up "$index"
    ((index > 0)) || exit "$status"
    # 255 is ssh's own failure: the host may come back.
    ((status == 255)) || fail "the workers on ${hosts[index]} ended with status $status"
    sleep 2
    start "$index"
  done
done
