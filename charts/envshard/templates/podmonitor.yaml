{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-shards
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "envshard.labels" . | fromYaml) .Values.podMonitor.labels | toJson }}
spec:
  namespaceSelector:
    {{- if .Values.watchNamespaces }}
    matchNames: {{ toJson .Values.watchNamespaces }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchExpressions:
      - {key: envshard.dev/set, operator: Exists}
  podTargetLabels: [envshard.dev/set]
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: {{ .Values.podMonitor.interval | quote }}}
{{- end }}
