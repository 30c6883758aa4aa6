#!/bin/sh
# Runs at each boot. The node has no udev, whose work for each new interface would be emulated too.
set -e
modprobe kvm_amd || modprobe kvm_intel || echo "this node has no KVM" >&2
modprobe --all virtio_net overlay tun bridge br_netfilter veth nf_tables nf_conntrack loop
sysctl --quiet net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv6.conf.all.accept_dad=0 \
    net.ipv6.conf.default.accept_dad=0 fs.inotify.max_user_instances=8192 vm.stat_interval=10
# These serve until tiffin is installed.
mkdir -p /opt/tiffin/bin
cp --link --update=none /opt/lab/bin/* /opt/tiffin/bin
ip -batch - <<END
link set eth0 up
address add @NODE_V4@/24 dev eth0
address add @NODE_V6@/64 dev eth0 nodad
route add default via @LAB_V4@
route add default via @LAB_V6@
END
