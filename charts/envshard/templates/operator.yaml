apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "envshard.labels" . | nindent 4 }}
  annotations:
    envshard.dev/values: {{ toJson .Values | sha256sum | quote }}
spec:
  # One pod holds a Lease and acts. The other takes over if the first one's node dies.
  replicas: 2
  # An operator up to 0.4.0 takes no Lease, so it must stop before a new one starts. Trainers go on
  # while no operator runs.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "envshard.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "envshard.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name }}-operator
      {{- include "envshard.placement" . | nindent 6 }}
      {{- if not .Values.affinity }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "envshard.selector" . | nindent 20 }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "envshard.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [envshard-operator]
          args:
            - --health-port=8080
            - --own-account
            - {{ .Release.Namespace | quote }}
            - {{ .Release.Name }}-operator
            - --shard-image={{ .Values.shardImage | default (include "envshard.image" .) }}
            - --log-level={{ .Values.logLevel | default "info" }}
            {{- with .Values.shardRequests }}
            - {{ print "--shard-requests=" (toJson .) | toJson }}
            {{- end }}
            {{- with .Values.gatewayRequests }}
            - {{ print "--gateway-requests=" (toJson .) | toJson }}
            {{- end }}
            {{- if .Values.platformAssignsUser }}
            - --platform-user
            {{- end }}
            {{- if (.Values.networkPolicy).enabled }}
            - {{ print "--network-policy=" (include "envshard.networkPolicy" .) | toJson }}
            {{- end }}
            {{- with include "envshard.sandboxPod" . | fromJson }}
            - {{ print "--sandbox-pod=" (toJson .) | toJson }}
            {{- end }}
            {{- range .Values.shardImagePullSecrets }}
            - --pull-secret={{ .name }}
            {{- end }}
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
