# Keeps a service's memory and page cache when its neighbours need more. The kernel then reclaims
# from them first. Needs cgroup v2, and an agent that runs with --tiers.
apiVersion: cgwarden.io/v1alpha1
kind: CgroupPolicy
metadata:
  name: keep-cache
spec:
  selector:
    matchLabels:
      cgwarden.io/keep-cache: "true"
  container:
    memory:
      low: 100%
