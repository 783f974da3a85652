{{/* Short enough for the longest suffix, "-controller". */}}
{{- define "paddock.name" -}}
{{- $name := contains "paddock" .Release.Name | ternary .Release.Name (printf "%s-paddock" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "paddock.labels" -}}
app.kubernetes.io/name: paddock
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* The pods that take requests. */}}
{{- define "paddock.servers" -}}
{{ include "paddock.labels" . }}
app.kubernetes.io/component: {{ eq .Values.shape "joined" | ternary "controller" "server" }}
{{- end -}}

{{/* The pods that run workers. */}}
{{- define "paddock.workers" -}}
{{ include "paddock.labels" . }}
app.kubernetes.io/component: {{ eq .Values.shape "joined" | ternary "worker" "server" }}
{{- end -}}

{{- define "paddock.workersName" -}}
{{ include "paddock.name" . }}{{ if eq .Values.shape "joined" }}-worker{{ end }}
{{- end -}}

{{/* Takes the root and one of the secrets' values. */}}
{{- define "paddock.secretName" -}}
{{ (last .).existingSecret | default (include "paddock.name" (first .)) | quote }}
{{- end -}}
