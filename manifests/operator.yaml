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
    verbs: [list, watch, patch, delete]
  - apiGroups: [tiffin.dev]
    resources: [snapshots/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods, nodes]
    verbs: [get]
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
