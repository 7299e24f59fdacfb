# Keeps a batch pod from saturating the disk that holds the kubelet directory.
# On cgroup v1 a pod's limits do not cover its containers, so write container in place of pod there.
apiVersion: cgwarden.io/v1alpha1
kind: CgroupPolicy
metadata:
  name: io-cap
spec:
  selector:
    matchLabels:
      cgwarden.io/io-cap: "true"
  pod:
    io:
      - device: /var/lib/kubelet
        rbps: 100Mi
        wbps: 50Mi
        wiops: 2000
