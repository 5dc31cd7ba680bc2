{{- /*
An earlier CRD would drop the newer fields of every set, and an earlier operator would ignore them.
Helm goes on with the other objects when one is refused, so this policy guards all the chart's
objects. Helm is told to keep the policy, since a rollback would otherwise remove it.
*/}}
{{- if and .Values.installCRD (include "envshard.hasPolicies" .) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: envshard-no-downgrade
  labels: {{- include "envshard.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep, argocd.argoproj.io/sync-options: Prune=false}
spec:
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: envshard.dev/schema, operator: Exists}]
    resourceRules:
      - operations: [UPDATE]
        apiGroups: ["", apps, apiextensions.k8s.io, rbac.authorization.k8s.io, monitoring.coreos.com]
        apiVersions: ["*"]
        resources: [customresourcedefinitions, deployments, serviceaccounts, configmaps, clusterroles,
          clusterrolebindings, rolebindings, podmonitors, prometheusrules]
  validations:
    - expression: >-
        int(object.metadata.?labels[?'envshard.dev/schema'].orValue('0')) >=
        int(oldObject.metadata.?labels[?'envshard.dev/schema'].orValue('0'))
      message: >-
        an earlier release of EnvShard would drop fields of its sets; see "Going back" in
        docs/install.md
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: envshard-no-downgrade
  labels: {{- include "envshard.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep, argocd.argoproj.io/sync-options: Prune=false}
spec:
  policyName: envshard-no-downgrade
  validationActions: [Deny]
{{- end }}
