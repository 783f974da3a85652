{{- $name := include "paddock.name" . -}}
{{- $data := dict -}}
{{- range compact (list .Values.apiKey .Values.adminKey .Values.hubToken .Values.joinSecret) }}
{{- if and .value .existingSecret }}
{{- fail (printf "the secret %s has both a value and an existingSecret" .key) }}
{{- else if .value }}
{{- $_ := set $data .key (b64enc .value) }}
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
{{- range $key, $source := include "paddock.secrets" . | fromJson }}
{{- if $source.isMade }}
{{- $kept := lookup "v1" "Secret" $.Release.Namespace $source.name | dig "data" $key "" }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $source.name }}
  labels: {{- include "paddock.labels" $ | nindent 4 }}
# A tool that only renders the chart makes up another each time, which must not replace this one.
immutable: true
data:
  {{ $key }}: {{ $kept | default (randAlphaNum 40 | b64enc) | quote }}
{{- end }}
{{- end }}
