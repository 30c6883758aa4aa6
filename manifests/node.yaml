# The identity of tiffin-node, the daemon on each node.
apiVersion: v1
kind: Namespace
metadata:
  name: tiffin-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tiffin-node
  namespace: tiffin-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tiffin-node
rules:
  - apiGroups: [""]
    resources: [pods, namespaces]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [agents.x-k8s.io]
    resources: [sandboxes]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [tiffin.dev]
    resources: [snapshots]
    verbs: [get, list, watch, create]
  - apiGroups: [tiffin.dev]
    resources: [snapshots/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: tiffin-node
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: tiffin-node
subjects:
  - kind: ServiceAccount
    name: tiffin-node
    namespace: tiffin-system
