{{- /*
Helm installs the files in crds/ once, and never upgrades them. This hook does. It only runs if a CRD
differs, so that a change of mode in an emergency waits for no pod.
*/}}

{{- /* Takes a list of the root and the weight of the hook. */}}
{{- define "cgwarden.hookMetadata" -}}
{{ include "cgwarden.metadata" (list (first .) "cgwarden-crds") }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- if dig "upgrade" true (.Values.crds | default dict) }}
{{- $names := list }}
{{- $isStale := false }}
{{- range $path, $_ := .Files.Glob "crds/*.yaml" }}
{{- $own := ($.Files.Get $path | fromYaml).metadata }}
{{- $names = append $names $own.name }}
{{- /* `helm template` finds nothing, and its user applies the CRDs. */}}
{{- $found := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $own.name }}
{{- $digest := dig "metadata" "annotations" "cgwarden.io/digest" "" $found }}
{{- if and (or $found $.Release.IsUpgrade) (ne $digest (get $own.annotations "cgwarden.io/digest")) }}
{{- $isStale = true }}
{{- end }}
{{- end }}

{{- if $isStale }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "cgwarden.hookMetadata" (list . 0) | nindent 2 }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "cgwarden.hookMetadata" (list . 0) | nindent 2 }}
rules:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: {{ toJson $names }}
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "cgwarden.hookMetadata" (list . 1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cgwarden-crds}
subjects:
  - {kind: ServiceAccount, name: cgwarden-crds, namespace: {{ .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "cgwarden.hookMetadata" (list . 2) | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  backoffLimit: 3
  template:
    metadata:
      labels:
        {{- include "cgwarden.strings" (list (dict "app.kubernetes.io/name" "cgwarden-crds") .Values.commonLabels) | nindent 8 }}
    spec:
      serviceAccountName: cgwarden-crds
      restartPolicy: Never
      enableServiceLinks: false
      nodeSelector:
        {{- toYaml .Values.nodeSelector | nindent 8 }}
      {{- include "cgwarden.affinity" dict | nindent 6 }}
      # The agents' tolerations would let the pod land on a node that is not ready.
      {{- with (.Values.controller).tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: apply
          {{- include "cgwarden.image" . | nindent 10 }}
          args: [crd, --apply]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 128Mi}
          securityContext:
            {{- include "cgwarden.unprivileged" . | nindent 12 }}
{{- end }}
{{- end }}
