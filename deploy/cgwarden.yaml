# Made by `cargo xtask generate`.
---
# Source: cgwarden/templates/controller.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "cgwarden-controller"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden-controller
    app.kubernetes.io/version: 0.1.0
  namespace: kube-system
---
# Source: cgwarden/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "cgwarden"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden
    app.kubernetes.io/version: 0.1.0
  namespace: kube-system
---
# Source: cgwarden/templates/controller.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "cgwarden-controller"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden-controller
    app.kubernetes.io/version: 0.1.0
rules:
  - apiGroups: [cgwarden.io]
    resources: [cgrouppolicies, cgroupnodes, cgroupoverrides]
    verbs: [list, watch]
  - apiGroups: [cgwarden.io]
    resources: [cgrouppolicies/status, cgroupoverrides/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
# Source: cgwarden/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "cgwarden"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden
    app.kubernetes.io/version: 0.1.0
rules:
  - apiGroups: [cgwarden.io]
    resources: [cgrouppolicies]
    verbs: [list, watch]
  - apiGroups: [cgwarden.io]
    resources: [cgrouppolicies/status]
    verbs: [patch]
  - apiGroups: [cgwarden.io]
    resources: [cgroupnodes]
    verbs: [list, watch, create, patch]
  - apiGroups: [cgwarden.io]
    resources: [cgroupoverrides]
    verbs: [list, watch]
  - apiGroups: [cgwarden.io]
    resources: [cgroupoverrides/status]
    verbs: [patch]
  # The agent looks for these to learn whether an override's requestedBy has been checked.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [cgwarden-requester]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [apps.kusionstack.io]
    resources: [podtransitionrules]
    verbs: [get]
  - apiGroups: [cgwarden.io]
    resources: [rolloutbudgets]
    verbs: [get, list, create, update, delete]
  - apiGroups: [kubedirector.hpe.com]
    resources: [kubedirectorapps]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
---
# Source: cgwarden/templates/user-roles.yaml
# Bind this in a namespace to let its users make overrides there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "cgwarden-override"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden
    app.kubernetes.io/version: 0.1.0
rules:
  - apiGroups: [cgwarden.io]
    resources: [cgroupoverrides]
    verbs: [get, list, watch, create, delete]
  # An override names its pod's uid.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
---
# Source: cgwarden/templates/user-roles.yaml
# Bind this in the cluster to let users read the policies and their status.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "cgwarden-status"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden
    app.kubernetes.io/version: 0.1.0
rules:
  - apiGroups: [cgwarden.io]
    resources: [cgrouppolicies, cgroupnodes]
    verbs: [get, list, watch]
---
# Source: cgwarden/templates/controller.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "cgwarden-controller"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden-controller
    app.kubernetes.io/version: 0.1.0
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cgwarden-controller}
subjects:
  - {kind: ServiceAccount, name: cgwarden-controller, namespace: kube-system}
---
# Source: cgwarden/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "cgwarden"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden
    app.kubernetes.io/version: 0.1.0
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cgwarden}
subjects:
  - {kind: ServiceAccount, name: cgwarden, namespace: kube-system}
---
# Source: cgwarden/templates/controller.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "cgwarden-controller"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden-controller
    app.kubernetes.io/version: 0.1.0
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list, watch]
  # RBAC cannot limit a creation to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [cgwarden-controller]
    verbs: [get, patch]
---
# Source: cgwarden/templates/controller.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "cgwarden-controller"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden-controller
    app.kubernetes.io/version: 0.1.0
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: cgwarden-controller}
subjects:
  - {kind: ServiceAccount, name: cgwarden-controller, namespace: kube-system}
---
# Source: cgwarden/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "cgwarden"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden
    app.kubernetes.io/version: 0.1.0
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cgwarden
      app.kubernetes.io/instance: cgwarden
  updateStrategy:
    type: RollingUpdate
    # No surge: two agents on a node would both adjust each container, and the runtime would refuse it.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: cgwarden
        app.kubernetes.io/name: cgwarden
        runtimeproxy.koordinator.sh/skip-hookserver: "true"
    spec:
      serviceAccountName: cgwarden
      priorityClassName: "system-node-critical"
      # Writers and OOM victims are named by the host's process ids.
      hostPID: true
      hostNetwork: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: kubernetes.io/arch
                operator: In
                values:
                - amd64
                - arm64
      containers:
        - name: cgwarden
          image: "cgwarden:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --mode=audit
            - --metrics-addr=[$(POD_IP)]:9467
          env:
            # As variables, so that `cgwarden doctor` in this pod has them too.
            - {name: CGWARDEN_KUBERNETES, value: "on"}
            - {name: CGWARDEN_HOST_ROOT, value: /host}
            - {name: CGWARDEN_CGROUP_ROOT, value: /cgroup}
            - {name: CGWARDEN_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: CGWARDEN_POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: metrics, containerPort: 9467}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 15
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 15
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            # For the sockets of the runtime and D-Bus, which are made anew at each restart, and for disks by path.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: cgroup, mountPath: /cgroup}
            # For the pins, which keep the observer recording while the agent restarts.
            - {name: bpffs, mountPath: /sys/fs/bpf}
            - {name: state, mountPath: /var/lib/cgwarden}
            - {name: sockets, mountPath: /run/cgwarden}
      volumes:
        - {name: host, hostPath: {path: /, type: Directory}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: bpffs, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: state, hostPath: {path: "/var/lib/cgwarden", type: DirectoryOrCreate}}
        - {name: sockets, hostPath: {path: /run/cgwarden, type: DirectoryOrCreate}}
---
# Source: cgwarden/templates/controller.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "cgwarden-controller"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden-controller
    app.kubernetes.io/version: 0.1.0
  namespace: kube-system
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: cgwarden-controller
      app.kubernetes.io/instance: cgwarden
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: cgwarden
        app.kubernetes.io/name: cgwarden-controller
    spec:
      serviceAccountName: cgwarden-controller
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: kubernetes.io/arch
                operator: In
                values:
                - amd64
                - arm64
      containers:
        - name: controller
          image: "cgwarden:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - controller
            - --metrics-addr=[$(POD_IP)]:9468
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: metrics, containerPort: 9468}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 15
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            limits:
              memory: 192Mi
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
