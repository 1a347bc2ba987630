{{- if .Values.topics.create }}
# A hook runs before the release's own settings exist, so it has a copy.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-topics
  labels: {{- include "longplay.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{ include "longplay.settings" . }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-topics
  labels: {{- include "longplay.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{- include "longplay.labels" . | nindent 8 }}
        app.kubernetes.io/component: topics
    spec:
      restartPolicy: Never
      {{- include "longplay.pod" . | nindent 6 }}
      containers:
        - name: topics
          args: [topics, create, --config, /etc/longplay/longplay.toml]
          {{- include "longplay.container" . | nindent 10 }}
      volumes:
        - { name: settings, configMap: { name: {{ .Release.Name }}-topics } }
        - { name: state, emptyDir: {} }
        {{- include "longplay.volumes" . | nindent 8 }}
{{- end }}
