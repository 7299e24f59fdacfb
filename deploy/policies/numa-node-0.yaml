# Keeps a container and its memory on NUMA node 0. Put in the CPUs that `lscpu` shows for that node.
apiVersion: cgwarden.io/v1alpha1
kind: CgroupPolicy
metadata:
  name: numa-node-0
spec:
  selector:
    matchLabels:
      cgwarden.io/numa: "0"
  container:
    cpuset:
      cpus: 0-1
      mems: 0
