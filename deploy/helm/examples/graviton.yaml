# AWS c8g.16xlarge: 64 Graviton4 cores of one thread each, 128 GiB, one NUMA node.
replicas: 2
onePodPerNode: true
cpus: 60
memory: 96Gi
nodeSelector:
  kubernetes.io/arch: arm64
  node.kubernetes.io/instance-type: c8g.16xlarge
settings:
  weights: int8
