apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/tiffin/cri.sock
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
podPidsLimit: 4096
featureGates: {ImageVolume: true}
makeIPTablesUtilChains: false
# The nodes' own images cannot be pulled again, and tests fill the memory and the disk on purpose.
imageGCHighThresholdPercent: 100
evictionHard: {}
# A pod is still evicted for exceeding its own storage limits, and soon.
localStorageCapacityIsolation: true
volumeStatsAggPeriod: 10s
# An emulated node is slow, and pays dearly for housekeeping.
runtimeRequestTimeout: 10m
nodeStatusUpdateFrequency: 30s
nodeLeaseDurationSeconds: 120
containerLogMonitorInterval: 60s
containerLogMaxSize: 100Mi
