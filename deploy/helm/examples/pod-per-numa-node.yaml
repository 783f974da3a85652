# A worker pod on each NUMA node of three hosts of 2 x 48 cores with 2 threads each, and one
# controller. The kubelet's topologyManagerPolicy must be single-numa-node.
shape: joined
replicas: 6
# A node's 96, less room for the reserved CPUs and the controller.
cpus: 88
memory: 128Gi
strategy:
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
controller:
  cpus: 4
  memory: 4Gi
