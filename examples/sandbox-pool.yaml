# A warm pool of upstream's agent-sandbox, on tiffin. Any image will do.
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxTemplate
metadata:
  name: agent
spec:
  podTemplate:
    metadata:
      annotations:
        tiffin.dev/serve-sdk: "true"
    spec:
      runtimeClassName: tiffin
      containers:
        - name: main
          image: lab.test/python:latest
          command: [sh, -c, 'trap exit TERM; while sleep 1; do echo "count $((n += 1))"; done']
          workingDir: /tmp
---
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxWarmPool
metadata:
  name: agent
spec:
  replicas: 1
  sandboxTemplateRef:
    name: agent
