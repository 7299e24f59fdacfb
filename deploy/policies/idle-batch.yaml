# Has a batch pod yield the CPU whenever the other pods of its QoS class want it. Needs Linux 5.15.
apiVersion: cgwarden.io/v1alpha1
kind: CgroupPolicy
metadata:
  name: idle-batch
spec:
  selector:
    matchLabels:
      cgwarden.io/idle: "true"
  withPod: true
  container:
    cpu:
      idle: true
