apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "cgwarden.metadata" (list . "cgwarden") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      {{- include "cgwarden.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # No surge: two agents on a node would both adjust each container, and the runtime would refuse it.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ .Values.maxUnavailable }}}
  template:
    metadata:
      labels:
        {{- $own := include "cgwarden.selector" . | fromYaml }}
        {{- $skipsHooks := dict "runtimeproxy.koordinator.sh/skip-hookserver" "true" }}
        {{- include "cgwarden.strings" (list $own .Values.podLabels $skipsHooks .Values.commonLabels) | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- include "cgwarden.strings" (list .) | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: cgwarden
      priorityClassName: {{ .Values.priorityClassName | quote }}
      # Writers and OOM victims are named by the host's process ids.
      hostPID: true
      hostNetwork: {{ .Values.hostNetwork }}
      {{- with .Values.dnsPolicy }}
      dnsPolicy: {{ . }}
      {{- end }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      nodeSelector:
        {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations:
        {{- toYaml .Values.tolerations | nindent 8 }}
      {{- include "cgwarden.affinity" .Values.affinity | nindent 6 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: cgwarden
          {{- include "cgwarden.image" . | nindent 10 }}
          args:
            - run
            - --mode={{ .Values.mode }}
            - --metrics-addr=[$(POD_IP)]:{{ .Values.metrics.port }}
            {{- if .Values.nri.directOnly }}
            - --nri-direct-only
            {{- end }}
            {{- if (.Values.tiers).enabled }}
            - --tiers
            {{- end }}
            {{- with (.Values.tiers).maxProtected }}
            - --max-protected={{ kindIs "float64" . | ternary (int64 .) . }}
            {{- end }}
            {{- if .Values.koordinator.enabled }}
            - --koordinator
            {{- end }}
            {{- if .Values.koordinator.numaMemory }}
            - --koordinator-numa-memory
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            # As variables, so that `cgwarden doctor` in this pod has them too.
            - {name: CGWARDEN_KUBERNETES, value: "on"}
            - {name: CGWARDEN_HOST_ROOT, value: /host}
            - {name: CGWARDEN_CGROUP_ROOT, value: /cgroup}
            - {name: CGWARDEN_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: CGWARDEN_POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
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
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
            {{- with .Values.seLinuxOptions }}
            seLinuxOptions:
              {{- toYaml . | nindent 14 }}
            {{- end }}
          volumeMounts:
            # For the sockets of the runtime and D-Bus, which are made anew at each restart, and for disks by path.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: {{ .Values.mountPropagation | default "HostToContainer" }}}
            - {name: cgroup, mountPath: /cgroup}
            # For the pins, which keep the observer recording while the agent restarts.
            - {name: bpffs, mountPath: /sys/fs/bpf}
            - {name: state, mountPath: /var/lib/cgwarden}
            - {name: sockets, mountPath: /run/cgwarden}
            {{- if .Values.proxy.enabled }}
            - {name: hookserver, mountPath: /etc/runtime/hookserver.d}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: host, hostPath: {path: /, type: Directory}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: bpffs, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: state, hostPath: {path: {{ .Values.stateDir | quote }}, type: DirectoryOrCreate}}
        - {name: sockets, hostPath: {path: /run/cgwarden, type: DirectoryOrCreate}}
        {{- if .Values.proxy.enabled }}
        - {name: hookserver, hostPath: {path: /etc/runtime/hookserver.d, type: DirectoryOrCreate}}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
