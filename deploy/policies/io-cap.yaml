# Keeps a batch pod from saturating the disk that holds the kubelet directory.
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
