{{- range $name, $workers := .Values.workers }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-worker-{{ $name }}
  labels: {{- include "longplay.labels" $ | nindent 4 }}
spec:
  replicas: {{ $workers.replicas }}
  # All workers of an agent must have the same settings. Events wait in Kafka meanwhile.
  strategy: { type: Recreate }
  selector:
    matchLabels: {{- include "longplay.labels" $ | nindent 6 }}
      app.kubernetes.io/component: worker-{{ $name }}
  template:
    metadata:
      labels: {{- include "longplay.labels" $ | nindent 8 }}
        app.kubernetes.io/component: worker-{{ $name }}
      annotations: {{- include "longplay.annotations" $ | nindent 8 }}
    spec:
      {{- include "longplay.pod" $ | nindent 6 }}
      containers:
        - name: worker
          args: {{ concat (list "worker") ($workers.agents | default list) (list "--config" "/etc/longplay/longplay.toml") | toJson }}
          ports:
            - { name: http, containerPort: 9470 }
          resources: {{ $workers.resources | default dict | toJson }}
          {{- include "longplay.container" $ | nindent 10 }}
          {{- include "longplay.probes" $ | nindent 10 }}
      volumes:
        - { name: settings, configMap: { name: {{ $.Release.Name }}-settings } }
        - name: state
          {{- if $.Values.state.storageClassName }}
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                storageClassName: {{ quote $.Values.state.storageClassName }}
                resources: { requests: { storage: {{ quote $.Values.state.size }} } }
          {{- else }}
          emptyDir: { sizeLimit: {{ quote $.Values.state.size }} }
          {{- end }}
        {{- include "longplay.volumes" $ | nindent 8 }}
{{- end }}
