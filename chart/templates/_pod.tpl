{{- define "longplay.labels" -}}
app.kubernetes.io/name: longplay
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "longplay.settings" -}}
data:
  longplay.toml: {{ required "settings is empty. Add --set-file settings=longplay.toml." .Values.settings | quote }}
{{- end }}

{{/* The checksum restarts the pods when the settings change. */}}
{{- define "longplay.annotations" -}}
checksum/settings: {{ .Values.settings | sha256sum | quote }}
{{- with .Values.podAnnotations }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "longplay.pod" -}}
enableServiceLinks: false
automountServiceAccountToken: false
terminationGracePeriodSeconds: 30
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  seccompProfile: { type: RuntimeDefault }
serviceAccountName: {{ .Values.serviceAccountName | default "default" | quote }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{/* The volumes of every pod, beside its settings and its state. */}}
{{- define "longplay.volumes" -}}
- { name: tmp, emptyDir: {} }
{{- with .Values.filesSecret }}
- { name: files, secret: { secretName: {{ quote . }} } }
{{- end }}
{{- end }}

{{- define "longplay.container" -}}
{{- $secret := required "secret is empty. Name a Secret with LONGPLAY_SERVE__TOKEN and LONGPLAY_WORKER__SIGNING_KEY." .Values.secret -}}
image: {{ required "image is empty. Build the Dockerfile, push it, and name it here." .Values.image | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
envFrom:
  - secretRef: { name: {{ quote $secret }} }
env:
  {{- /* These are named too, so that a pod does not start without them. */}}
  {{- range list "LONGPLAY_SERVE__TOKEN" "LONGPLAY_WORKER__SIGNING_KEY" }}
  - { name: {{ . }}, valueFrom: { secretKeyRef: { name: {{ quote $secret }}, key: {{ . }} } } }
  {{- end }}
  - { name: LONGPLAY_SERVE__HOST, value: 0.0.0.0 }
  - { name: LONGPLAY_SERVE__PORT, value: "8470" }
  - { name: LONGPLAY_WORKER__HOST, value: 0.0.0.0 }
  - { name: LONGPLAY_WORKER__PORT, value: "9470" }
  - { name: LONGPLAY_WORKER__STATE_DIR, value: /var/lib/longplay/state }
volumeMounts:
  - { name: settings, mountPath: /etc/longplay, readOnly: true }
  - { name: state, mountPath: /var/lib/longplay }
  - { name: tmp, mountPath: /tmp }
  {{- if .Values.filesSecret }}
  - { name: files, mountPath: /etc/longplay-files, readOnly: true }
  {{- end }}
{{- end }}

{{- define "longplay.probes" -}}
startupProbe: { httpGet: { path: /livez, port: http }, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150 }
livenessProbe: { httpGet: { path: /livez, port: http }, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6 }
readinessProbe: { httpGet: { path: /readyz, port: http }, periodSeconds: 5, timeoutSeconds: 5 }
{{- end }}
