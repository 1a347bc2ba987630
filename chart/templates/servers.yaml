apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-server
  labels: {{- include "longplay.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.server.replicas }}
  strategy: { type: RollingUpdate, rollingUpdate: { maxUnavailable: 0 } }
  selector:
    matchLabels: {{- include "longplay.labels" . | nindent 6 }}
      app.kubernetes.io/component: server
  template:
    metadata:
      labels: {{- include "longplay.labels" . | nindent 8 }}
        app.kubernetes.io/component: server
      annotations: {{- include "longplay.annotations" . | nindent 8 }}
    spec:
      {{- include "longplay.pod" . | nindent 6 }}
      containers:
        - name: server
          args: [serve, --config, /etc/longplay/longplay.toml]
          ports:
            - { name: http, containerPort: 8470 }
          resources: {{ toJson .Values.server.resources }}
          # It answers until the Service has stopped sending it requests.
          lifecycle: { preStop: { exec: { command: [sleep, "5"] } } }
          {{- include "longplay.container" . | nindent 10 }}
          {{- include "longplay.probes" . | nindent 10 }}
      volumes:
        - { name: settings, configMap: { name: {{ .Release.Name }}-settings } }
        - { name: state, emptyDir: {} }
        {{- include "longplay.volumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "longplay.labels" . | nindent 4 }}
spec:
  selector: {{- include "longplay.labels" . | nindent 4 }}
    app.kubernetes.io/component: server
  ports:
    - { name: http, port: 8470, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-server
  labels: {{- include "longplay.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "longplay.labels" . | nindent 6 }}
      app.kubernetes.io/component: server
