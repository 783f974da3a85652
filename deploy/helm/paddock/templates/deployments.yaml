{{- $isJoined := eq .Values.shape "joined" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "paddock.workersName" . }}
  labels: {{- include "paddock.workers" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  {{- with .Values.strategy }}
  strategy: {{ toJson . }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "paddock.workers" . | nindent 6 }}
  template:
    {{- include "paddock.pod" (dict "root" . "role" ($isJoined | ternary "worker" "server")) | nindent 4 }}
{{- if $isJoined }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "paddock.name" . }}-controller
  labels: {{- include "paddock.servers" . | nindent 4 }}
spec:
  replicas: {{ .Values.controller.replicas | default 2 | int }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "paddock.servers" . | nindent 6 }}
  template:
    {{- include "paddock.pod" (dict "root" . "role" "controller") | nindent 4 }}
{{- end }}
