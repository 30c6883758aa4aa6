# Kubernetes pulls a `latest` tag at every start unless told otherwise, and no registry has the nodes' own images.
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata: {name: lab-pull-policy}
spec:
  reinvocationPolicy: Never
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >
          Object{spec: Object.spec{containers: object.spec.containers.map(c,
            c.imagePullPolicy == "Always" && c.?image.orValue("").startsWith("lab.test/"),
            Object.spec.containers{name: c.name, imagePullPolicy: "IfNotPresent"})}}
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >
          !has(object.spec.initContainers) ? Object{} :
          Object{spec: Object.spec{initContainers: object.spec.initContainers.map(c,
            c.imagePullPolicy == "Always" && c.?image.orValue("").startsWith("lab.test/"),
            Object.spec.initContainers{name: c.name, imagePullPolicy: "IfNotPresent"})}}
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata: {name: lab-pull-policy}
spec: {policyName: lab-pull-policy}
---
# CoreDNS runs beside the control plane, so its endpoint is given by hand.
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec:
  clusterIP: "@CLUSTER_DNS@"
  ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53, protocol: TCP}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kube-dns, namespace: kube-system, labels: {kubernetes.io/service-name: kube-dns}}
addressType: IPv4
endpoints: [{addresses: ["@LAB_V4@"]}]
ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53, protocol: TCP}]
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: runc-ptp}
handler: runc-ptp
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: tiffin-ptp}
handler: tiffin-ptp
overhead:
  podFixed: {cpu: 10m, memory: 64Mi}
