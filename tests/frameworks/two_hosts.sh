#!/usr/bin/env bash
# Usage, inside `unshare --net --uts`: two_hosts.sh FOLDER PYTHON ARGUMENTS...
# Makes a second network namespace, joins it to this one by a veth pair, and runs one torchrun node in each.
# FOLDER gets the second node's pid, both nodes' logs, and at the end the link's counters.
set -euo pipefail
folder=$1 python=$2
shift 2
PATH=$PATH:/usr/sbin:/sbin

unshare --net --uts sleep infinity &
holder=$!
trap 'kill $(jobs -p)' EXIT
until [[ $(readlink /proc/$holder/ns/net) != "$(readlink /proc/$$/ns/net)" ]]; do sleep 0.01; done
second=(nsenter --target "$holder" --net --uts)

ip link add wire type veth peer name wire netns "$holder"
prepare='hostname host$0 && ip address add 192.0.2.$0/24 dev wire && ip link set wire up && ip link set lo up'
sh -c "$prepare" 1
"${second[@]}" sh -c "$prepare" 2

export GLOO_SOCKET_IFNAME=wire
torchrun=("$python" -m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 192.0.2.1)
"${torchrun[@]}" --node-rank 0 "$@" &>"$folder/node0.log" &
first_node=$!
"${second[@]}" "${torchrun[@]}" --node-rank 1 "$@" &>"$folder/node1.log" &
echo $! >"$folder/node1.pid"
wait $! || true
wait $first_node || true
ip -json -statistics link show wire >"$folder/link.json"
