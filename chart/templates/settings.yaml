apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-settings
  labels: {{- include "longplay.labels" . | nindent 4 }}
{{ include "longplay.settings" . }}
