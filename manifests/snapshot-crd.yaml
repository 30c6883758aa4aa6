# Generated from api/src/snapshot.rs.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: snapshots.tiffin.dev
spec:
  group: tiffin.dev
  names:
    kind: Snapshot
    plural: snapshots
    singular: snapshot
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.source.pod
      name: Pod
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].reason
      name: Status
      type: string
    - jsonPath: .status.size
      name: Size
      type: integer
    - jsonPath: .status.storedBytes
      name: Added
      type: integer
    - jsonPath: .status.nodes[0]
      name: Node
      type: string
    - jsonPath: .status.parent
      name: Parent
      type: string
    - jsonPath: .status.expires
      name: Expires
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A running pod's memory and disks at one instant, kept on its node.
        properties:
          spec:
            properties:
              source:
                description: Exactly one of these.
                oneOf:
                - required:
                  - pod
                - required:
                  - sandbox
                - required:
                  - suspended
                - required:
                  - upload
                properties:
                  pod:
                    description: A running pod in this namespace.
                    type: string
                  sandbox:
                    description: A running Sandbox in this namespace.
                    type: string
                  suspended:
                    description: The Sandbox that this is the suspended state of. Only a node makes such a one.
                    type: string
                  upload:
                    description: The pod through which `kubectl tiffin restore --from` sends a file.
                    type: string
                type: object
                x-kubernetes-validations:
                - message: cannot be changed
                  rule: self == oldSelf
              ttl:
                description: >-
                  How long after its creation it is deleted, such as `1h30m` or `7d`. The default
                  is never.
                nullable: true
                type: string
            required:
            - source
            type: object
          status:
            nullable: true
            properties:
              conditions:
                default: []
                items:
                  properties:
                    lastTransitionTime:
                      type: string
                    message:
                      type: string
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              digest:
                description: The hash of its manifest.
                nullable: true
                type: string
              expires:
                description: When its `ttl` runs out, or what is wrong with that.
                nullable: true
                type: string
              nodes:
                default: []
                description: The nodes that hold its data, or are about to.
                items:
                  type: string
                type: array
              parent:
                description: The snapshot that its pod was last saved as, restored from or reset to.
                nullable: true
                type: string
              setAside:
                description: Why that pod could not resume it. It is then an ordinary Snapshot.
                nullable: true
                type: string
              size:
                description: The bytes of memory, disks and image layers that it holds.
                format: int64
                nullable: true
                type: integer
              source:
                description: The pod that the spec names, as it was found.
                nullable: true
                properties:
                  node:
                    type: string
                  pod:
                    type: string
                  uid:
                    type: string
                required:
                - node
                - pod
                - uid
                type: object
              spentBy:
                description: "Of a suspended state: the uid of the pod that has resumed it, or has started from something else."
                nullable: true
                type: string
              storedBytes:
                description: >-
                  The bytes that it added to the node's disk, beyond what it shares with earlier
                  snapshots.
                format: int64
                nullable: true
                type: integer
              template:
                description: The pod's labels, annotations and spec.
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              volumesLeftOut:
                default: []
                description: The pod's persistent volumes and host paths, which are no part of it.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        title: Snapshot
        type: object
    selectableFields:
    - jsonPath: .status.source.node
    served: true
    storage: true
    subresources:
      status: {}
