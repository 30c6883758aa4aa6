#!/bin/sh
# Runs critest on a node with these arguments, and prints its report.
#
# It gets a containerd of its own, with the node's settings. The kubelet would remove its pods from the node's, and
# the cluster's pods and images stay out of its reach.
set -eu
home=/var/lib/critest
socket=/run/critest/containerd.sock
unit=critest-containerd

clean_up() {
    if systemctl --quiet is-active $unit; then
        crictl --runtime-endpoint unix://$socket --timeout 2m rmp --all --force >&2 || true
        systemctl stop $unit
    fi
    # A case that fails leaves its mounts.
    findmnt --list --noheadings --output TARGET | grep -E '^(/run|/var/lib)/critest/' | sort -r | xargs -r umount --lazy
    rm -rf $home /run/critest
}

# Also first, in case the last run was killed.
clean_up
trap clean_up EXIT
mkdir -p $home/tmp
systemd-run --quiet --collect --unit $unit --service-type notify -p Delegate=yes -p TasksMax=infinity \
    -p TimeoutStartSec=300 containerd --root $home/root --state /run/critest --address $socket
ctr --namespace k8s.io images export --local - lab.test/pause:latest |
    ctr --namespace k8s.io --address $socket images import --local - >&2

# The report says which cases failed. If there is none, this script fails.
TMPDIR=$home/tmp critest -runtime-endpoint unix://$socket -image-endpoint unix://$socket \
    -ginkgo.no-color -ginkgo.json-report $home/report.json "$@" >&2 || true
cat $home/report.json
