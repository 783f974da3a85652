{{- $name := include "paddock.name" . -}}
{{- $data := dict -}}
{{- range list .Values.apiKey .Values.hubToken .Values.joinSecret }}
{{- if and .value .existingSecret }}
{{- fail (printf "the secret %s has both a value and an existingSecret" .key) }}
{{- else if .value }}
{{- $_ := set $data .key (b64enc .value) }}
{{- end }}
{{- end }}
{{- with .Values.joinSecret }}
{{- if and (eq $.Values.shape "joined") (not .value) (not .existingSecret) }}
{{- $kept := lookup "v1" "Secret" $.Release.Namespace $name | dig "data" .key "" }}
{{- $_ := set $data .key ($kept | default (randAlphaNum 40 | b64enc)) }}
{{- end }}
{{- end }}
{{- if $data }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "paddock.labels" . | nindent 4 }}
data: {{ toJson $data }}
{{- end }}
