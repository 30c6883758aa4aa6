# The identity of tiffin-operator. node.yaml, which is applied earlier, makes its namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tiffin-operator
  namespace: tiffin-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tiffin-operator
rules:
  - apiGroups: [tiffin.dev]
    resources: [snapshots]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [tiffin.dev]
    resources: [snapshots/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods, nodes]
    verbs: [get]
  - apiGroups: [agents.x-k8s.io]
    resources: [sandboxes]
    verbs: [get]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [podsnapshots.podsnapshot.gke.io, podsnapshotmanualtriggers.podsnapshot.gke.io]
    verbs: [get, create, patch]
  - apiGroups: [podsnapshot.gke.io]
    resources: [podsnapshots]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [podsnapshot.gke.io]
    resources: [podsnapshotmanualtriggers]
    verbs: [list, watch]
  - apiGroups: [podsnapshot.gke.io]
    resources: [podsnapshots/status, podsnapshotmanualtriggers/status]
    verbs: [patch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: tiffin-operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: tiffin-operator
subjects:
  - kind: ServiceAccount
    name: tiffin-operator
    namespace: tiffin-system
