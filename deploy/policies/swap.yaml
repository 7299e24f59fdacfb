# Lets a workload move cold pages to swap, up to half of its memory limit. The node needs swap.
# withPod raises the pod's swap limit too, if kubelet has given it one.
apiVersion: cgwarden.io/v1alpha1
kind: CgroupPolicy
metadata:
  name: swap
spec:
  selector:
    matchLabels:
      cgwarden.io/swap: "true"
  withPod: true
  container:
    memory:
      swap: 50%
