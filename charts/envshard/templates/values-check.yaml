{{- /*
After a refused rollback, Helm holds no revision as deployed, and --reuse-values takes the values of
the revision that was never applied.
*/}}
{{- $running := lookup "apps/v1" "Deployment" .Release.Namespace (print .Release.Name "-operator") }}
{{- $values := dig "metadata" "annotations" "envshard.dev/values" "" $running }}
{{- if and .Release.IsUpgrade $values (ne $values (toJson .Values | sha256sum)) }}
{{- $latest := dict "deployed" 0 "superseded" 0 }}
{{- range (lookup "v1" "Secret" .Release.Namespace "").items }}
{{- $labels := .metadata.labels | default dict }}
{{- if and (eq (get $labels "owner") "helm") (eq (get $labels "name") $.Release.Name) }}
{{- $_ := set $latest $labels.status (max (get $latest $labels.status) $labels.version) }}
{{- end }}
{{- end }}
{{- if and $latest.superseded (not $latest.deployed) }}
{{- fail (printf "the last rollback was refused, and these are not the values that are running; first run `helm rollback %s %v -n %s`" .Release.Name $latest.superseded .Release.Namespace) }}
{{- end }}
{{- end }}
