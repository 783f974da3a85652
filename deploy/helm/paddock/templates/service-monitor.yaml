{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "paddock.name" . }}
  labels:
    {{- include "paddock.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "paddock.servers" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ quote .Values.serviceMonitor.interval }}
      {{- if .Values.tls.existingSecret }}
      scheme: https
      tlsConfig: {{ toJson .Values.serviceMonitor.tlsConfig }}
      {{- end }}
{{- end }}
