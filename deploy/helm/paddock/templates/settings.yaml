{{- $owned := dict
  "model" "model" "models" "models" "host" "host" "shutdown-timeout" "drainSeconds"
  "port" "service.httpPort" "http-port" "service.httpPort" "grpc-port" "service.grpcPort"
  "api-key" "apiKey" "admin-key" "adminKey" "allow-anonymous" "allowAnonymous"
  "join-secret" "joinSecret" "join-port" "shape" "ray" "shape"
  "ssl-certfile" "tls.existingSecret" "join-certfile" "tls.joinSecret" -}}
{{- range $key, $_ := .Values.settings }}
{{- with get $owned (include "paddock.setting" $key) }}
{{- fail (printf "settings.%s is the chart's to set; use the value %s" $key .) }}
{{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "paddock.name" . }}
  labels: {{- include "paddock.labels" . | nindent 4 }}
data:
  paddock.yaml: |
    {{- $served := empty .Values.models | ternary (dict "model" .Values.model) (dict "models" .Values.models) }}
    {{- merge (dict "version" 1) $served .Values.settings | toYaml | nindent 4 }}
