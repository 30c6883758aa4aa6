# Another runtime would ignore tiffin's annotations: a clone would start cold, with open egress.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: tiffin-annotations
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods]
  matchConditions:
    - name: another-runtime
      expression: "!object.spec.?runtimeClassName.orValue('').matches('^tiffin(-.*)?$')"
  variables:
    # Keys that a pod already has are let through, so that older pods can still be updated.
    - name: added
      expression: >-
        object.metadata.?annotations.orValue({}).filter(key,
          key.lowerAscii().startsWith('tiffin.dev/') &&
          (oldObject == null || !(key in oldObject.metadata.?annotations.orValue({}))))
  validations:
    - expression: size(variables.added) == 0
      messageExpression: >-
        'annotation ' + variables.added[0] + ' needs runtimeClassName: tiffin'
      message: "tiffin.dev/ annotations need runtimeClassName: tiffin"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: tiffin-annotations
spec:
  policyName: tiffin-annotations
  validationActions: [Deny]
