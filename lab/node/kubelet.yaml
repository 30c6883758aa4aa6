apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: systemd
authentication:
  x509: {clientCAFile: /etc/lab/ca.crt}
authorization: {mode: AlwaysAllow}
tlsCertFile: /etc/lab/node.crt
tlsPrivateKeyFile: /etc/lab/node.key
clusterDomain: cluster.local
clusterDNS: ["@CLUSTER_DNS@"]
resolvConf: ""
maxPods: 250
makeIPTablesUtilChains: false
# The images cannot be pulled again, and tests fill the memory and the disk on purpose.
imageGCHighThresholdPercent: 100
evictionHard: {}
# An emulated node is slow, and pays dearly for housekeeping.
runtimeRequestTimeout: 10m
nodeStatusUpdateFrequency: 30s
nodeLeaseDurationSeconds: 120
volumeStatsAggPeriod: 10m
containerLogMonitorInterval: 60s
