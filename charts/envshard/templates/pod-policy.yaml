{{- if and (.Values.admission).enabled (include "envshard.hasPolicies" .) }}
{{- $wayOut := "; an administrator can label the namespace envshard.dev/allow-pod-overrides=true" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-pod-templates
  labels: {{- include "envshard.labels" . | nindent 4 }}
spec:
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: envshard.dev/allow-pod-overrides, operator: NotIn, values: ["true"]}
        {{- with .Values.watchNamespaces }}
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
        {{- end }}
    resourceRules:
      - {operations: [CREATE, UPDATE], apiGroups: [envshard.dev], apiVersions: ["*"], resources: [envshardsets]}
  variables:
    - name: now
      expression: "[object.spec.?podTemplate.?spec.orValue({}), object.spec.?gateway.?podTemplate.?spec.orValue({})]"
    - name: before
      expression: >-
        oldObject == null ? [{}, {}] :
        [oldObject.spec.?podTemplate.?spec.orValue({}), oldObject.spec.?gateway.?podTemplate.?spec.orValue({})]
    # A set from before the policy keeps its templates for as long as they do not change.
    - name: pods
      expression: "[0, 1].filter(i, variables.now[i] != variables.before[i]).map(i, dyn(variables.now[i]))"
    # A list may be null, which removes the generated one.
    - name: volumes
      expression: "variables.pods.map(p, 'volumes' in p && type(p.volumes) == list ? p.volumes : [])"
    - name: containers
      expression: >-
        variables.pods.map(p, 'containers' in p && type(p.containers) == list ? p.containers : []) +
        variables.pods.map(p, 'initContainers' in p && type(p.initContainers) == list ? p.initContainers : [])
  validations:
    - expression: "variables.pods.all(p, !('serviceAccountName' in p) && !('serviceAccount' in p))"
      message: a podTemplate may not name a service account{{ $wayOut }}
    # A null is refused too, since it would remove the generated `false`.
    - expression: >-
        variables.pods.all(p, !('automountServiceAccountToken' in p) || p.automountServiceAccountToken == false) &&
        variables.volumes.all(own, own.all(v, !('projected' in v) || v.projected == null ||
          !('sources' in v.projected) || v.projected.sources == null ||
          v.projected.sources.all(s, !('serviceAccountToken' in s))))
      message: a podTemplate may not mount a service account's token{{ $wayOut }}
    - expression: >-
        variables.pods.all(p, ['hostNetwork', 'hostPID', 'hostIPC'].all(f, !(f in p) || p[f] != true)) &&
        variables.volumes.all(own, own.all(v, !('hostPath' in v))) &&
        variables.containers.all(own, own.all(c,
          (!('ports' in c) || c.ports == null || c.ports.all(port, !('hostPort' in port))) &&
          (!('securityContext' in c) || c.securityContext == null || [c.securityContext].all(s,
            (!('privileged' in s) || s.privileged != true) &&
            (!('capabilities' in s) || s.capabilities == null || !('add' in s.capabilities) ||
              s.capabilities.add == null || size(s.capabilities.add) == 0)))))
      message: a podTemplate may not use the host's namespaces, files, ports or privileges{{ $wayOut }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name }}-pod-templates
  labels: {{- include "envshard.labels" . | nindent 4 }}
spec:
  policyName: {{ .Release.Name }}-pod-templates
  validationActions: [Deny]
{{- end }}
