apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: tiffin
handler: tiffin
# The guest's kernel and agent, and the monitor.
overhead:
  podFixed:
    cpu: 10m
    memory: 64Mi
