{{- define "envshard.selector" -}}
app.kubernetes.io/name: envshard-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "envshard.labels" -}}
{{ include "envshard.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
envshard.dev/schema: "5"
{{- end }}

{{- define "envshard.hasPolicies" -}}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}true{{ end -}}
{{- end }}

{{- /* A values file's 20260101 arrives as a float, which would print as 2.0260101e+07. */}}
{{- define "envshard.image" -}}
{{- $tag := .Values.image.tag -}}
{{- if kindIs "float64" $tag }}{{ $tag = int64 $tag }}{{ end -}}
{{ .Values.image.repository }}:{{ toString $tag | default .Chart.AppVersion }}
{{- end }}

{{- /* The operator is always admitted, since it reads each pod's load. */}}
{{- define "envshard.networkPolicy" -}}
{{- $operator := dict
  "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace))
  "podSelector" (dict "matchLabels" (include "envshard.selector" . | fromYaml)) -}}
{{- $policy := .Values.networkPolicy -}}
{{- $egress := ternary ($policy.egress | default list) nil ($policy.limitEgress | default false) -}}
{{- $from := ternary $policy.from (list (dict "podSelector" dict)) (hasKey $policy "from") -}}
{{ dict "from" (append $from $operator) "egress" $egress | toJson }}
{{- end }}

{{- define "envshard.sandboxPod" -}}
{{- $pod := dict -}}
{{- range $field := list "seccompProfile" "appArmorProfile" -}}
{{- with get ($.Values.sandbox | default dict) $field -}}
{{- $pod = merge $pod (dict "securityContext" (dict $field .)) -}}
{{- end -}}
{{- end -}}
{{- with (.Values.sandbox).runtimeClassName }}{{ $pod = set $pod "runtimeClassName" . }}{{ end -}}
{{- if and $pod (.Values.sandbox).ownUsers }}{{ $pod = set $pod "hostUsers" false }}{{ end -}}
{{ toJson $pod }}
{{- end }}

{{- /* What the chart's own pods have in common. */}}
{{- define "envshard.placement" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- range $field := list "imagePullSecrets" "nodeSelector" "affinity" "priorityClassName" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- /* By default, pods on a node that dies are replaced only after five minutes. */}}
{{- $tolerations := .Values.tolerations | default list }}
{{- range $taint := list "not-ready" "unreachable" }}
{{- $tolerations = append $tolerations (dict "key" (print "node.kubernetes.io/" $taint) "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 5) }}
{{- end }}
tolerations: {{ toJson $tolerations }}
{{- end }}
