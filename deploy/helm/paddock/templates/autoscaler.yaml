{{- if .Values.autoscaling.enabled }}
{{- $queue := dict
  "metric" (dict "name" "paddock_queued_sequences")
  "target" (dict "type" "AverageValue" "averageValue" (toString .Values.autoscaling.queuedPerPod)) -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "paddock.workersName" . }}
  labels: {{- include "paddock.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "paddock.workersName" . }}}
  minReplicas: {{ int .Values.autoscaling.minReplicas }}
  maxReplicas: {{ int .Values.autoscaling.maxReplicas }}
  metrics:
    {{- if eq .Values.shape "joined" }}
    # One queue for all worker pods, in the controller.
    - type: Object
      object:
        describedObject: {apiVersion: v1, kind: Service, name: {{ include "paddock.name" . }}}
        {{- toYaml $queue | nindent 8 }}
    {{- else }}
    - type: Pods
      pods: {{- toYaml $queue | nindent 8 }}
    {{- end }}
  behavior:
    # An empty queue does not mean idle pods, so they go one at a time.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
