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

{{/* In JSON, the Secret's name and key for each secret in use, and whether the chart makes it. */}}
{{- define "paddock.secrets" -}}
{{- $name := include "paddock.name" . -}}
{{- $hasKeyFile := false -}}
{{- range $key, $_ := .Values.settings }}
{{- if eq (include "paddock.setting" $key) "api-key-file" }}{{ $hasKeyFile = true }}{{ end }}
{{- end }}
{{- range .Values.extraEnv }}
{{- if eq .name "PADDOCK_API_KEY_FILE" }}{{ $hasKeyFile = true }}{{ end }}
{{- end }}
{{- $needed := dict "api-key" (not (or .Values.allowAnonymous $hasKeyFile)) "join-secret" (eq .Values.shape "joined") -}}
{{- $secrets := dict "api-key" .Values.apiKey "admin-key" .Values.adminKey "hub-token" .Values.hubToken "join-secret" .Values.joinSecret -}}
{{- $found := dict -}}
{{- range $key, $given := $secrets }}
{{- if and $given (or $given.value $given.existingSecret) }}
{{- if and (eq $key "api-key") $.Values.allowAnonymous }}
{{- fail "allowAnonymous serves without a key, but apiKey gives one; set only one of them" }}
{{- end }}
{{- $_ := set $found $key (dict "name" ($given.existingSecret | default $name) "key" $given.key) }}
{{- else if get $needed $key }}
{{- $_ := set $found $key (dict "name" (printf "%s-%s" $name $key) "key" $key "isMade" true) }}
{{- end }}
{{- end }}
{{- toJson $found -}}
{{- end -}}

{{/* Takes a key of `settings`, which Paddock reads in several spellings. */}}
{{- define "paddock.setting" -}}
{{ . | lower | replace "_" "-" | trimAll "-" }}
{{- end -}}
