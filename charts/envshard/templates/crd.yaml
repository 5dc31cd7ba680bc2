{{- /* A template, since Helm never upgrades what is in crds/. */}}
{{- if .Values.installCRD }}
{{ .Files.Get "files/crd.yaml" }}
{{- end }}
