# Lifts a container's CPU limit at each start, until it has passed its probes or a minute is over.
apiVersion: cgwarden.io/v1alpha1
kind: CgroupPolicy
metadata:
  name: startup-boost
spec:
  selector:
    matchLabels:
      cgwarden.io/boost: "true"
  boost:
    cpu: max
    timeout: 1m
