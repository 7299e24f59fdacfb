# Keeps a container and its memory on NUMA node 0. `lscpu` shows which CPUs that node has.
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
      cpus: 0-7
      mems: 0
