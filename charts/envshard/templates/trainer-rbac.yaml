# Neither role is bound here: bind it in the namespace of a trainer's set.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-trainer
  labels: {{- include "envshard.labels" . | nindent 4 }}
rules:
  - {apiGroups: [envshard.dev], resources: [envshardsets], verbs: [get]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
{{- if .Values.remoteTrainerSets }}
---
# What a trainer outside the cluster needs on top of that.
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
