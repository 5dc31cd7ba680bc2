{{- /* `helm upgrade --reuse-values` keeps the image's tag, whose operator may be too old. */}}
apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-image-must-be-{{ .Chart.AppVersion | replace "." "-" }}-or-later
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
    helm.sh/hook-output-log-policy: hook-failed
    {{- with .Values.podAnnotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  activeDeadlineSeconds: 280
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "envshard.placement" . | nindent 2 }}
  containers:
    - name: check
      image: {{ include "envshard.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command:
        - python
        - -c
        - |
          import importlib.metadata, sys
          own, wanted = importlib.metadata.version("envshard"), sys.argv[1]
          if [*map(int, own.split(".")[:2])] < [*map(int, wanted.split(".")[:2])]:
              sys.exit(f"the image has EnvShard {own}, and the chart needs {wanted}; set image.tag")
        - {{ .Chart.AppVersion | quote }}
      resources: {{ toJson .Values.resources }}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
