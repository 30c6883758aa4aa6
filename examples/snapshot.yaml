# Saves the pod in source.yaml, which has to be running, and keeps that for a day.
apiVersion: tiffin.dev/v1alpha1
kind: Snapshot
metadata:
  name: counter-saved
spec:
  source:
    pod: counter
  ttl: 1d
