# Kubernetes pulls a `latest` tag at every start unless told otherwise, and the lab reaches no registry.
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
          Object{spec: Object.spec{containers: object.spec.containers.map(c, c.imagePullPolicy == "Always",
            Object.spec.containers{name: c.name, imagePullPolicy: "IfNotPresent"})}}
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >
          !has(object.spec.initContainers) ? Object{} :
          Object{spec: Object.spec{initContainers: object.spec.initContainers.map(c, c.imagePullPolicy == "Always",
            Object.spec.initContainers{name: c.name, imagePullPolicy: "IfNotPresent"})}}
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata: {name: lab-pull-policy}
spec: {policyName: lab-pull-policy}
