{{- define "cgwarden.selector" -}}
app.kubernetes.io/name: cgwarden
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- /* The name is fixed, so that a second release, with a second agent on each node, cannot be installed. */}}
{{- define "cgwarden.metadata" -}}
name: cgwarden
labels:
  {{- include "cgwarden.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}
