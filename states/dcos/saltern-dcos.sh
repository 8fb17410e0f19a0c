#!/bin/bash
# DC/OS's own procedures on one node. The role sets URL, KIND, VERSION and CONFIG.
set -euo pipefail
marker=/opt/mesosphere/etc/dcos-version.json
record=/var/lib/saltern-dcos-config

get() { curl --fail --silent --show-error --location --noproxy '*' "$@"; }
installed() { grep -o '"version": *"[^"]*"' "$marker" | cut -d'"' -f4; }
same_config() { [ ! -e "$record" ] || [ "$(cat "$record")" = "$CONFIG" ]; }
note_config() { (umask 077 && echo "$CONFIG" >"$record"); }
run() {
    script=$(mktemp)
    trap 'rm -f "$script"' EXIT
    get --output "$script" "$URL/$1"
    bash "$script" "${@:2}"
}
mesos() { get --header 'Content-Type: application/json' --data "$1" http://leader.mesos:5050/api/v1; }

case $1 in
install)
    note_config
    run "$VERSION/dcos_install.sh" "$KIND"
    ;;
is-behind)
    [ -e "$marker" ] && ! { [ "$(installed)" = "$VERSION" ] && same_config; }
    ;;
upgrade)
    if [ "$(installed)" != "$VERSION" ] && ! same_config; then
        echo "DC/OS cannot change its version and its config in one run; change one of them back" >&2
        exit 1
    fi
    run "upgrades/$(installed)-to-$VERSION.sh"
    note_config
    ;;
drain)
    agent=$(basename "$(readlink /var/lib/mesos/slave/meta/slaves/latest)")
    mesos "{\"type\": \"DRAIN_AGENT\", \"drain_agent\": {\"agent_id\": {\"value\": \"$agent\"}, \"mark_gone\": true,
        \"max_grace_period\": {\"seconds\": $2}}}"
    until agents=$(mesos '{"type": "GET_AGENTS"}') && [[ $agents != *"\"$agent\""* ]]; do sleep 1; done
    ;;
esac
