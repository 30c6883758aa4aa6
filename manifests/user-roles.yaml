# Adds Snapshots to Kubernetes' own roles. No user may write a status, since it says whose memory a node saves.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tiffin-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [tiffin.dev]
    resources: [snapshots]
    verbs: [get, list, watch]
---
# `edit` includes `view`, and `admin` includes `edit`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tiffin-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [tiffin.dev]
    resources: [snapshots]
    verbs: [create, update, patch, delete, deletecollection]
