# agent-sandbox's router, without the probes and the watch that would keep an emulated node busy.
apiVersion: apps/v1
kind: Deployment
metadata: {name: sandbox-router, namespace: agent-sandbox-system}
spec:
  selector: {matchLabels: {app: sandbox-router}}
  template:
    metadata: {labels: {app: sandbox-router}}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: router
          image: lab.test/sandbox-router:latest
          command: [/sandbox-router, --cache-enabled=false]
---
apiVersion: v1
kind: Service
metadata: {name: sandbox-router-svc, namespace: agent-sandbox-system}
spec:
  selector: {app: sandbox-router}
  ports: [{port: 8080}]
