#!/bin/sh
# with-containerd NAME COMMAND...
#
# Runs a command on a node beside a containerd and a CRI proxy of its own, at /run/NAME/containerd.sock and cri.sock.
# The kubelet would remove its pods from the node's containerd, and the cluster's pods and images stay out of its reach.
# This one has the node's settings, the pause image, and those in $IMAGES.
set -eu
name=${1:?}
shift
home=/var/lib/$name
state=/run/$name
socket=$state/containerd.sock

clean_up() {
    if systemctl --quiet is-active "$name-cri"; then
        systemctl stop "$name-cri"
    fi
    if systemctl --quiet is-active "$name-containerd"; then
        crictl --runtime-endpoint "unix://$socket" --timeout 2m rmp --all --force >&2 || true
        systemctl stop "$name-containerd"
    fi
    # A case that fails leaves its mounts.
    findmnt --list --noheadings --output TARGET | grep -E "^(/run|/var/lib)/$name/" | sort -r | xargs -r umount --lazy
    rm -rf "$home" "$state"
}

exec 9>"$state.lock"
flock 9
# Also first, in case the last run was killed.
clean_up
trap clean_up EXIT
mkdir -p "$home/tmp"
systemd-run --quiet --collect --unit "$name-containerd" --service-type notify -p Delegate=yes -p TasksMax=infinity \
    -p TimeoutStartSec=300 containerd --root "$home/root" --state "$state" --address "$socket"
systemd-run --quiet --collect --unit "$name-cri" \
    /opt/tiffin/bin/tiffin-cri --listen "$state/cri.sock" --containerd "$socket"
# shellcheck disable=SC2086 # It is a list.
ctr --namespace k8s.io images export --local - lab.test/pause:latest ${IMAGES-} |
    ctr --namespace k8s.io --address "$socket" images import --local - >&2
timeout 60 sh -c "until [ -S $state/cri.sock ]; do sleep 0.1; done"

TMPDIR=$home/tmp "$@" 9>&-
