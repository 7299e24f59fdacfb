{{- /*
With --reuse-values, Helm leaves out the defaults of values that the earlier chart did not have. So a
template must work without any value that has been added since the first release.
*/}}

{{- define "cgwarden.selector" -}}
app.kubernetes.io/name: cgwarden
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "cgwarden.controllerSelector" -}}
app.kubernetes.io/name: cgwarden-controller
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- /* Takes a list of maps, and writes them as one map of strings. An earlier map wins. */}}
{{- define "cgwarden.strings" -}}
{{- $all := dict }}
{{- range reverse . }}
{{- range $name, $value := . }}
{{- $_ := set $all $name (kindIs "float64" $value | ternary (toJson $value) (toString $value)) }}
{{- end }}
{{- end }}
{{- toYaml $all }}
{{- end }}

{{- /*
Takes a list of the root, the object's name and any further labels. The names are fixed, so that a second
release, with a second agent on each node, cannot be installed.
*/}}
{{- define "cgwarden.metadata" -}}
{{- $root := first . -}}
{{- $own := include "cgwarden.selector" $root | fromYaml | merge (dict "app.kubernetes.io/version" $root.Chart.AppVersion) -}}
name: {{ index . 1 | quote }}
labels:
  {{- include "cgwarden.strings" (concat (slice . 2) (list $own $root.Values.commonLabels)) | nindent 2 }}
{{- end }}

{{- define "cgwarden.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- /* Takes the affinity from the values, and adds the image's architectures unless it has a nodeAffinity. */}}
{{- define "cgwarden.affinity" -}}
{{- $architectures := dict "key" "kubernetes.io/arch" "operator" "In" "values" (list "amd64" "arm64") }}
{{- $terms := dict "nodeSelectorTerms" (list (dict "matchExpressions" (list $architectures))) }}
{{- $affinity := deepCopy (. | default dict) }}
{{- if not $affinity.nodeAffinity }}
{{- $_ := set $affinity "nodeAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" $terms) }}
{{- end }}
{{- toYaml (dict "affinity" $affinity) }}
{{- end }}

{{- /* The security context of the containers that only talk to the API server. */}}
{{- define "cgwarden.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- /* Writes "true" unless the controller is turned off. */}}
{{- define "cgwarden.hasController" -}}
{{- if dig "enabled" true (.Values.controller | default dict) }}true{{ end }}
{{- end }}

{{- /* Writes "true" if the cluster has ValidatingAdmissionPolicy objects. */}}
{{- define "cgwarden.hasAdmissionPolicies" -}}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}true{{ end }}
{{- end }}
