{{- if include "cgwarden.hasController" . }}
{{- $values := .Values.controller | default dict }}
{{- $metadata := include "cgwarden.metadata" (list . "cgwarden-controller" (include "cgwarden.controllerSelector" . | fromYaml)) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata | nindent 2 }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- $metadata | nindent 2 }}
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
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cgwarden-controller}
subjects:
  - {kind: ServiceAccount, name: cgwarden-controller, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $metadata | nindent 2 }}
  namespace: {{ .Release.Namespace }}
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
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- $metadata | nindent 2 }}
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: cgwarden-controller}
subjects:
  - {kind: ServiceAccount, name: cgwarden-controller, namespace: {{ .Release.Namespace }}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- $metadata | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ dig "replicas" 1 $values }}
  selector:
    matchLabels:
      {{- include "cgwarden.controllerSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "cgwarden.strings" (list (include "cgwarden.controllerSelector" . | fromYaml) .Values.commonLabels) | nindent 8 }}
    spec:
      serviceAccountName: cgwarden-controller
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      nodeSelector:
        {{- toYaml ($values.nodeSelector | default .Values.nodeSelector) | nindent 8 }}
      {{- include "cgwarden.affinity" $values.affinity | nindent 6 }}
      {{- range $field := list "priorityClassName" "tolerations" }}
      {{- with get $values $field }}
      {{- toYaml (dict $field .) | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: controller
          {{- include "cgwarden.image" . | nindent 10 }}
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
            {{- $usual := dict "requests" (dict "cpu" "10m" "memory" "32Mi") "limits" (dict "memory" "192Mi") }}
            {{- toYaml (dig "resources" $usual $values) | nindent 12 }}
          securityContext:
            {{- include "cgwarden.unprivileged" . | nindent 12 }}
{{- end }}
