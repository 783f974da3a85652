{{- if .Values.inferencePool.enabled }}
{{- $picker := .Values.inferencePool.endpointPicker -}}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ include "paddock.name" . }}
  labels: {{- include "paddock.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "paddock.servers" . | nindent 6 }}
  targetPorts: [{number: 8000}]
  endpointPickerRef:
    name: {{ required "set inferencePool.endpointPicker.name to the picker's service" $picker.name | quote }}
    port: {number: {{ int $picker.port }}}
{{- end }}
