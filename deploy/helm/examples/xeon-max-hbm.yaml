# 2 x Xeon Max 9480 in flat mode with sub-NUMA clustering: eight workers, each in its 16 GB of HBM.
# Leave the kubelet's memoryManagerPolicy at None, or the pod's cpuset may lack the HBM nodes.
replicas: 1
onePodPerNode: true
cpus: 216
memory: 160Gi
nodeSelector:
  paddock/memory: hbm
# Copy deploy/seccomp.json to /var/lib/kubelet/seccomp/paddock.json on each of these nodes.
seccompProfile: paddock.json
strategy: {type: Recreate}
settings:
  memory-nodes: hbm
