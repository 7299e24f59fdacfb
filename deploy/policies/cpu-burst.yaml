# Lets a container save up unused CPU time for short spikes, instead of being throttled in them.
# Its pod gets the burst too. Needs Linux 5.14.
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
