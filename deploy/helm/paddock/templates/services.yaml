{{- $name := include "paddock.name" . -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "paddock.servers" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  {{- if eq .Values.shape "joined" }}
  # A stored response is known only to the controller that made it.
  sessionAffinity: ClientIP
  {{- end }}
  selector: {{- include "paddock.servers" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.httpPort }}, targetPort: http}
    - name: grpc
      port: {{ int .Values.service.grpcPort }}
      targetPort: grpc
      {{- if not .Values.tls.existingSecret }}
      appProtocol: kubernetes.io/h2c
      {{- end }}
---
# A gRPC client keeps one connection, so it must see the pods in order to spread over them.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-headless
  labels: {{- include "paddock.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "paddock.servers" . | nindent 4 }}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051}
{{- if eq .Values.shape "joined" }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-joining
  labels: {{- include "paddock.labels" . | nindent 4 }}
spec:
  # A worker joins every controller, and none is ready until one has.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "paddock.servers" . | nindent 4 }}
  ports:
    - {name: join, port: 50052, appProtocol: tcp}
{{- end }}
