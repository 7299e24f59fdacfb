# Reclaims from a container as it nears its memory limit. If that stalls it, the agent reports the
# stall and lifts the value, so the container grows or is killed as it would be otherwise. Needs cgroup v2.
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
