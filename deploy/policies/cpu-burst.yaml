# Lets a container save up unused CPU time for short spikes, instead of being throttled in them.
# The pod has a quota of its own, so it needs burst too; that may not exceed its quota.
# Needs Linux 5.14.
apiVersion: cgwarden.io/v1alpha1
kind: CgroupPolicy
metadata:
  name: cpu-burst
spec:
  selector:
    matchLabels:
      cgwarden.io/burst: "true"
  container:
    cpu:
      burst: 100%
  pod:
    cpu:
      burst: 10ms
