# The chart binds none of these roles. Bind them in the namespace of the user's sets.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-trainer
  labels: {{- include "envshard.labels" . | nindent 4 }}
rules:
  - {apiGroups: [envshard.dev], resources: [envshardsets], verbs: [get]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [envshard-wake], verbs: [create, patch]}
---
# For `envshard deploy`, `logs` and `delete`, and for training on the sets from anywhere.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-researcher
  labels: {{- include "envshard.labels" . | nindent 4 }}
rules:
  - apiGroups: [envshard.dev]
    resources: [envshardsets, envshardsets/scale]
    verbs: [get, list, watch, create, update, patch, delete]
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [pods, events], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/log, pods/proxy, secrets], verbs: [get]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [envshard-wake], verbs: [create, patch]}
{{- if .Values.remoteTrainerSets }}
---
# What a trainer outside the cluster needs on top of the trainer role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-remote-trainer
  labels: {{- include "envshard.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
    resourceNames:
      {{- range .Values.remoteTrainerSets }}
      - {{ . }}-token
      {{- end }}
{{- end }}
