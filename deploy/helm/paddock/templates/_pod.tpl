{{/* Takes "root", and a "role" of server, controller or worker. */}}
{{- define "paddock.pod" -}}
{{- $root := .root -}}
{{- $values := $root.Values -}}
{{- $name := include "paddock.name" $root -}}
{{- $isWorker := eq .role "worker" -}}
{{- $isController := eq .role "controller" -}}
{{- $own := $isController | ternary $values.controller $values -}}
{{- $labels := include ($isWorker | ternary "paddock.workers" "paddock.servers") $root -}}
{{- $secrets := include "paddock.secrets" $root | fromJson -}}
{{- $apiKey := and (not $isWorker) (get $secrets "api-key") -}}
{{- $tls := and (not $isWorker) $values.tls.existingSecret -}}
{{- $joinTls := and (ne .role "server") $values.tls.joinSecret -}}
{{- /* Services take a moment to stop sending to a pod. No service sends to a worker pod. */ -}}
{{- $pause := $isWorker | ternary 0 5 -}}
metadata:
  labels: {{- $labels | nindent 4 }}
  annotations:
    checksum/settings: {{ include (print $root.Template.BasePath "/settings.yaml") $root | sha256sum }}
    checksum/secrets: {{ print $values.hubToken.value $values.joinSecret.value (($values.adminKey).value | default "") | sha256sum }}
    {{- with $values.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  # For a service named paddock, the links would be PADDOCK_* variables.
  enableServiceLinks: false
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ add $pause $values.drainSeconds 10 }}
  {{- with $values.priorityClassName }}
  priorityClassName: {{ quote . }}
  {{- end }}
  imagePullSecrets: {{ toJson $values.image.pullSecrets }}
  nodeSelector: {{ toJson $own.nodeSelector }}
  tolerations: {{ toJson $own.tolerations }}
  {{- $affinity := deepCopy $own.affinity }}
  {{- if and $values.onePodPerNode (not $isController) }}
  {{- $rule := "requiredDuringSchedulingIgnoredDuringExecution" }}
  {{- $apart := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (fromYaml $labels)) }}
  {{- $anti := $affinity.podAntiAffinity | default dict }}
  {{- $_ := set $affinity "podAntiAffinity" (set $anti $rule (append (get $anti $rule | default list) $apart)) }}
  {{- end }}
  affinity: {{ toJson $affinity }}
  {{- if $isController }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector: {matchLabels: {{ fromYaml $labels | toJson }}}
  {{- end }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile:
      {{- with $values.seccompProfile }}
      type: Localhost
      localhostProfile: {{ quote . }}
      {{- else }}
      type: RuntimeDefault
      {{- end }}
  containers:
    - name: paddock
      {{- $repository := required "set image.repository to where you pushed the image of deploy/Dockerfile" $values.image.repository }}
      image: {{ printf "%s:%v" $repository ($values.image.tag | default $root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args:
        {{- if $isWorker }}
        - worker
        - --join={{ $name }}-joining:50052
        - --health-port=50051
        {{- else }}
        - serve
        {{- end }}
        {{- if $isController }}
        - --workers=0
        - --join-port=50052
        {{- end }}
        - --config=/etc/paddock/settings/paddock.yaml
      env:
        - {name: PADDOCK_HOST, value: {{ quote $values.host }}}
        - {name: PADDOCK_SHUTDOWN_TIMEOUT, value: "{{ int $values.drainSeconds }}"}
        {{- if $apiKey }}
        - {name: PADDOCK_API_KEY_FILE, value: /etc/paddock/api-key/keys}
        {{- else if and $values.allowAnonymous (not $isWorker) }}
        - {name: PADDOCK_ALLOW_ANONYMOUS, value: "true"}
        {{- end }}
        {{- if $tls }}
        - {name: PADDOCK_SSL_CERTFILE, value: /etc/paddock/tls/tls.crt}
        - {name: PADDOCK_SSL_KEYFILE, value: /etc/paddock/tls/tls.key}
        {{- end }}
        {{- if and $joinTls $isWorker }}
        - {name: PADDOCK_JOIN_CA_FILE, value: /etc/paddock/join-tls/ca.crt}
        {{- else if $joinTls }}
        - {name: PADDOCK_JOIN_CERTFILE, value: /etc/paddock/join-tls/tls.crt}
        - {name: PADDOCK_JOIN_KEYFILE, value: /etc/paddock/join-tls/tls.key}
        {{- end }}
        {{- range $variable, $source := dict
          "PADDOCK_JOIN_SECRET" (and (ne .role "server") (get $secrets "join-secret"))
          "PADDOCK_ADMIN_KEY" (and (not $isWorker) (get $secrets "admin-key"))
          "HF_TOKEN" (get $secrets "hub-token") }}
        {{- with $source }}
        - name: {{ $variable }}
          valueFrom:
            secretKeyRef: {name: {{ quote .name }}, key: {{ quote .key }}}
        {{- end }}
        {{- end }}
        {{- with $values.extraEnv }}{{ toYaml . | nindent 8 }}{{ end }}
      ports:
        - {name: grpc, containerPort: 50051}
        {{- if not $isWorker }}
        - {name: http, containerPort: 8000}
        {{- end }}
        {{- if $isController }}
        - {name: join, containerPort: 50052}
        {{- end }}
      {{- $resources := dict "cpu" (int $own.cpus) "memory" $own.memory }}
      resources:
        requests: {{ toJson $resources }}
        limits: {{ toJson $resources }}
      {{- $isLive := "grpc: {port: 50051, service: liveness}" }}
      {{- $isReady := "grpc: {port: 50051}" }}
      {{- if $tls }}
      {{- $isLive = "httpGet: {port: 8000, scheme: HTTPS, path: /health/live}" }}
      {{- $isReady = "httpGet: {port: 8000, scheme: HTTPS, path: /health}" }}
      {{- end }}
      startupProbe:
        {{ $isLive }}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: {{ div $values.startupSeconds 2 }}
      readinessProbe:
        {{ $isReady }}
        periodSeconds: 3
        timeoutSeconds: 3
        failureThreshold: 2
      livenessProbe:
        {{ $isLive }}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      {{- if $pause }}
      lifecycle:
        preStop:
          sleep: {seconds: {{ $pause }}}
      {{- end }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: tmp, mountPath: /tmp}
        - {name: settings, mountPath: /etc/paddock/settings, readOnly: true}
        {{- range $volume, $isUsed := dict "api-key" $apiKey "tls" $tls "join-tls" $joinTls }}
        {{- if $isUsed }}
        - {name: {{ $volume }}, mountPath: /etc/paddock/{{ $volume }}, readOnly: true}
        {{- end }}
        {{- end }}
        {{- with $values.extraVolumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: cache
      {{- $values.cache.volume | default (dict "emptyDir" dict) | toYaml | nindent 6 }}
    - {name: tmp, emptyDir: {}}
    - {name: settings, configMap: {name: {{ $name }}}}
    {{- with $apiKey }}
    - name: api-key
      secret:
        secretName: {{ quote .name }}
        items: [{key: {{ quote .key }}, path: keys}]
    {{- end }}
    {{- if $tls }}
    - {name: tls, secret: {secretName: {{ quote $tls }}}}
    {{- end }}
    {{- if $joinTls }}
    - name: join-tls
      secret:
        secretName: {{ quote $joinTls }}
        {{- if $isWorker }}
        items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
    {{- end }}
    {{- with $values.extraVolumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end -}}
