# Slows a container down and reclaims from it as it nears its memory limit. Needs cgroup v2.
apiVersion: cgwarden.io/v1alpha1
kind: CgroupPolicy
metadata:
  name: throttle-before-oom
spec:
  selector:
    matchLabels:
      cgwarden.io/throttle: "true"
  container:
    memory:
      high: 90%
