{{- if .Values.disruptionBudget.enabled }}
# None covers a lone controller: it would keep its node from ever being drained.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "paddock.workersName" . }}
  labels: {{- include "paddock.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "paddock.workers" . | nindent 6 }}
{{- end }}
