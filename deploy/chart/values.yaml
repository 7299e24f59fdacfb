image:
  # Where you pushed the image, or the name under which each node has loaded it.
  repository: cgwarden
  # The chart's version, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# enforce; audit: report everything, and change nothing; pause: let hand edits stand;
# restore: put back what was changed, as the step before an uninstall.
mode: enforce

# Policies by name. Each value is the spec of a CgroupPolicy.
policies: {}

controller:
  # Fills in the status of each policy. Enforcement does not depend on it.
  enabled: true
  # One of the replicas leads.
  replicas: 1
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 192Mi}
  # That of the agents, if empty.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

crds:
  # Run a Job that applies the CRDs before an upgrade, if the cluster's differ from the chart's.
  upgrade: true

nri:
  # Adjust nothing through NRI, for use beside a plugin that sets the same fields.
  directOnly: false

tiers:
  # Also give kubelet's QoS tiers the memory protection of their pods. Without that, memory.min and memory.low have no effect.
  enabled: false
  # The most memory.min that a node's pods get together, as bytes or a percentage of allocatable memory. 50% if empty.
  maxProtected: ""

koordinator:
  # Follow Koordinator's labels and annotations.
  enabled: false
  # Also bind memory to the NUMA nodes that the scheduler chose.
  numaMemory: false

readinessGate:
  # Lets the agent write pods' status. Without that, a pod that lists cgwarden.io/enforced never turns Ready.
  enabled: true

proxy:
  # Register with koord-runtime-proxy.
  enabled: false

# More flags for `cgwarden run`, such as --runtime-values=report.
extraArgs: []
# More environment variables, volumes and mounts for the agent.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# The host's folder for state and history.
stateDir: /var/lib/cgwarden

# With true, the agent works without the pod network, and its metrics are on the node's address.
hostNetwork: false
# With hostNetwork, ClusterFirstWithHostNet lets the agent find a webhook by its Service's name.
dnsPolicy: ""
# For the host's root. None is for hosts whose / is not a shared mount.
mountPropagation: HostToContainer
# The agent's SELinux label, such as {type: super_t} on Bottlerocket.
seLinuxOptions: {}

metrics:
  port: 9467

podMonitor:
  # Needs the Prometheus operator.
  enabled: false
  interval: 30s
  labels: {}

prometheusRule:
  # The alert rules. Needs the Prometheus operator.
  enabled: false
  labels: {}

dashboard:
  # The Grafana dashboard, in a ConfigMap.
  enabled: false
  # Those by which Grafana's sidecar finds it. grafana_dashboard: "1", if empty.
  labels: {}
  # The release's namespace, if empty.
  namespace: ""

# There is no CPU limit, because the runtime waits for a throttled agent.
resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 256Mi}

priorityClassName: system-node-critical
# Add a ResourceQuota for the critical priority classes, which GKE wants outside kube-system.
priorityQuota: false
maxUnavailable: 10%
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
# Without a nodeAffinity of yours, the pods run on amd64 and arm64.
affinity: {}
podLabels: {}
podAnnotations: {}
# Labels for every object and pod.
commonLabels: {}
