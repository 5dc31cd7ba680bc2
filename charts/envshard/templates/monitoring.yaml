{{- /* The parentheses allow for values that are missing after `helm upgrade --reuse-values`. */}}
{{- if (.Values.dashboard).enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "envshard.labels" . | fromYaml) (.Values.dashboard.labels | default dict) | toJson }}
data:
  envshard.json: {{ .Files.Get "files/dashboard.yaml" | fromYaml | toJson | toJson }}
{{- end }}
{{- if (.Values.alerts).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "envshard.labels" . | fromYaml) (.Values.alerts.labels | default dict) | toJson }}
spec: {{ .Files.Get "files/alerts.yaml" | fromYaml | toJson }}
{{- end }}
