# One whole server on each host of 2 x 48 cores with 2 threads each. It starts a worker for each
# NUMA node. The kubelet's topologyManagerPolicy must not be single-numa-node.
replicas: 3
onePodPerNode: true
# 192, less the kubelet's reservedSystemCPUs and what daemon sets ask for.
cpus: 184
memory: 256Gi
# There is no spare host for a surge.
strategy:
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
