#!/bin/sh
# Installs the minion on an instance's first boot. The master sets these three before this text.
set -eu
: "${MINION_URL:?}" "${MINION_SHA256:?}" "${MINION_SETTINGS:?}"

new=/usr/bin/.saltern-minion.new
fetch() {
    if command -v curl >/dev/null; then
        curl --fail --silent --show-error --location --connect-timeout 10 --max-time 600 \
            --output "$new" "$MINION_URL"
    else
        wget --quiet --timeout 30 --tries 1 --output-document "$new" "$MINION_URL"
    fi
}

tries=0
until fetch; do
    tries=$((tries + 1))
    if [ "$tries" -ge 120 ]; then
        echo "saltern: cannot fetch the minion; is the master's port open for TCP?" >&2
        exit 1
    fi
    sleep 5
done
if ! echo "$MINION_SHA256  $new" | sha256sum --check --status; then
    rm -f "$new"
    echo "saltern: what was fetched is not the minion that the master named; it was not run" >&2
    exit 1
fi
chmod 700 "$new"
printf '%sinstance = "%s"\n' "$MINION_SETTINGS" "$(cat /var/lib/cloud/data/instance-id)" |
    "$new" --config /dev/stdin --install
rm "$new"
