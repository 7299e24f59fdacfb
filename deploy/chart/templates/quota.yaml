{{- if .Values.priorityQuota }}
# Some clusters only admit pods of a critical priority class to a namespace that has a quota for it.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "cgwarden.metadata" (list . "cgwarden") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
