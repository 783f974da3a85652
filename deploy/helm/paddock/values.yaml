image:
  # No image is published: build deploy/Dockerfile, and push it to your registry.
  repository: ""
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Hugging Face name, or a folder on a volume, such as /cache/my-model.
model: HuggingFaceTB/SmolLM2-360M-Instruct
# In its place, several: each a name, or a `model` with its own settings, as in the settings file.
models: []

# Flags of `paddock serve` without their dashes, such as `weights: int8`.
settings: {}

# standalone: each pod is a whole server.
# joined: worker pods join the controller pods, which replay a dead pod's requests on the others.
shape: standalone

# From here to `strategy`, the values are for the pods that run workers.
replicas: 1
# Whole logical CPUs. Requests equal limits, so the static CPU manager gives exclusive cores.
cpus: 2
# For the weights and KV cache of all of a pod's workers.
memory: 4Gi
nodeSelector: {}
tolerations: []
affinity: {}
# Never put two of these pods on one node.
onePodPerNode: false
strategy: {}

# The controller pods of the joined shape. All serve at once, over the same workers.
controller:
  replicas: 2
  cpus: 2
  memory: 2Gi
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The address that pods listen on; "::" in an IPv6 cluster.
host: 0.0.0.0
service:
  type: ClusterIP
  annotations: {}
  httpPort: 8000
  grpcPort: 50051

# How long a pod may take to download the model.
startupSeconds: 1800
# How long open requests may go on when a pod is stopped. The grace period follows from it.
drainSeconds: 60

cache:
  # Where models are downloaded to: any volume source, such as
  # `persistentVolumeClaim: {claimName: models}`. Empty means an emptyDir.
  volume: {}

# Each secret is either a `value`, or a `key` of the Secret named by `existingSecret`.
# Given neither, the chart makes an API key and a join secret, and `helm upgrade` keeps them. With a
# tool that only renders the chart, such as Argo CD, name an existingSecret for both.
# Several API keys go one a line, and a change reaches running pods.
apiKey: {value: "", existingSecret: "", key: api-key}
joinSecret: {value: "", existingSecret: "", key: join-secret}
# For `paddock drain` and `restart` from outside the pod. `kubectl exec` needs none.
adminKey: {value: "", existingSecret: "", key: admin-key}
hubToken: {value: "", existingSecret: "", key: hub-token}
# Make no API key, and serve whoever can reach the pods.
allowAnonymous: false

# Running pods take up renewed certificates.
tls:
  # A kubernetes.io/tls Secret for both API ports. The kubelet's gRPC probes cannot speak TLS,
  # so the server's probes become HTTPS.
  existingSecret: ""
  # The same for the join port, with a ca.crt too. It must be valid for the join service's name.
  # Without it, that port's certificates come from the join secret.
  joinSecret: ""

# A file under the kubelet's seccomp folder. Empty means the runtime's default profile.
seccompProfile: ""

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs an adapter that offers paddock_queued_sequences through the custom metrics API.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  queuedPerPod: 4

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
  tlsConfig: {}

# For the Gateway API Inference Extension, whose endpoint picker is installed separately.
inferencePool:
  enabled: false
  endpointPicker: {name: "", port: 9002}

podAnnotations: {}
priorityClassName: ""
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
