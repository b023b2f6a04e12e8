#!/bin/bash
# Makes a verbs device stand in for one without software, to try out the flags
# that "roce conform" has for those: one RC queue pair and one region, set up
# through the agent, and then left alone. The defaults suit a guest of the lab.
#
#   one-qp.sh FILE [PEER_IPV4 [GID_INDEX]]
#
# It writes the flags that describe the device to FILE and runs until that is
# removed. "one-qp.sh FILE reset" puts the queue pair back as it was at first.
set -eu
file=$1 peer=${2:-192.0.2.1} index=${3:-1}
if [ "$peer" = reset ]; then
	: >"$file.reset"
	while [ -e "$file.reset" ]; do sleep 0.01; done
	exit
fi

coproc roce-agent
declare -A got
ask() {
	local verdict words word
	echo "$*" >&"${COPROC[1]}"
	read -r verdict words <&"${COPROC[0]}"
	[ "$verdict" = ok ] || { echo "$1: $words" >&2; exit 1; }
	for word in $words; do got[${word%%=*}]=${word#*=}; done
}

connect() {
	ask modify qp="$qp" state=0
	ask modify qp="$qp" state=1 port=1 access=14
	# shellcheck disable=SC2086 # one argument for each byte
	ask modify qp="$qp" state=2 mtu=3 dest_qpn=0x42 rq_psn=0 rnr_timer=12 max_dest_rd_atomic=4 \
		gid="$(printf '00000000000000000000ffff%02x%02x%02x%02x' ${peer//./ })" gid_index="$index" hop_limit=64
}

ask open
ask buffer length=65536
ask pd && pd=${got[id]}
ask mr pd="$pd" addr="${got[addr]}" length=65536 access=15
ask cq depth=16
ask qp pd="$pd" type=2 send_cq="${got[id]}" recv_cq="${got[id]}" send_depth=1 recv_depth=1 sges=1 && qp=${got[id]}
connect
echo "--qpn 0x42 --remote-qpn ${got[qpn]} --psn 0 --remote-rkey ${got[rkey]} --remote-va ${got[addr]} --remote-size 65536" >"$file.new"
mv "$file.new" "$file"
while [ -e "$file" ]; do
	if [ -e "$file.reset" ]; then connect; rm "$file.reset"; fi
	read -r -t 0.02 <&"${COPROC[0]}" || true # a pause that starts no program
done
