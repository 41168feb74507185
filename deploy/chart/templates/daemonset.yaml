{{- if not .Values.cleanup.enabled }}
{{- $config := printf "--config=/var/lib/kube-proxy/%s" .Values.configMap.key }}
{{- $socketLB := .Values.socketLB }}
{{- if and (or $socketLB.pods $socketLB.localhost) (not $socketLB.enabled) }}
{{- fail "socketLB.pods and socketLB.localhost need socketLB.enabled" }}
{{- end }}
{{- $xdp := .Values.xdp | default dict }}
{{- if and $xdp.generic (not $xdp.interfaces) }}
{{- fail "xdp.generic needs xdp.interfaces" }}
{{- end }}
{{- $bpf := or $socketLB.enabled $xdp.interfaces }}
{{- $healthPort := regexFind ":[0-9]+$" (toString (get (.Values.config | default dict) "healthzBindAddress")) }}
{{- if and $healthPort (ne $healthPort (printf ":%d" (int .Values.health.port))) }}
{{- fail "health.port must be the port of config.healthzBindAddress, or the probes would restart every daemon" }}
{{- end }}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
{{- with .Values.config }}
{{- $_ := set $annotations "nftsvc/config-checksum" (toYaml . | sha256sum) }}
{{- end }}
{{- $nodes := deepCopy (.Values.nodeSelector | default dict) }}
{{- if .Values.trial }}
{{- $_ := set $nodes "nftsvc/trial" "true" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nftsvc
  namespace: {{ .Release.Namespace }}
  labels:
    k8s-app: nftsvc
spec:
  {{- /* The controller keeps one timer for all pods that wait. With several, the last can wait for ever. */}}
  minReadySeconds: {{ if eq (toString .Values.maxSurge) "1" }}{{ .Values.minReadySeconds }}{{ else }}0{{ end }}
  # The new pod starts beside the old one, and takes its ports when it stops. So the pod declares no port:
  # the scheduler would keep the two apart.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ .Values.maxSurge }}
      maxUnavailable: 0
  selector:
    matchLabels:
      k8s-app: nftsvc
  template:
    metadata:
      labels:
        k8s-app: nftsvc
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: nftsvc
      {{- include "nftsvc.onTheNode" . | nindent 6 }}
      nodeSelector:
        {{- toYaml $nodes | nindent 8 }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      initContainers:
        # Only the conntrack settings need every privilege.
        - name: settings
          {{- include "nftsvc.image" . | nindent 10 }}
          command: [/usr/local/bin/nftsvc, run, {{ $config }}, --init-only]
          securityContext:
            privileged: true
          volumeMounts:
            - name: config
              mountPath: /var/lib/kube-proxy
      containers:
        - name: nftsvc
          {{- include "nftsvc.image" . | nindent 10 }}
          command:
            - /usr/local/bin/nftsvc
            - run
            - {{ $config }}
            - --hostname-override=$(NODE_NAME)
            - --ready-file=/dev/shm/ready
            {{- with .Values.apiServer }}
            - --master={{ . }}
            {{- end }}
            {{- if $socketLB.enabled }}
            - --socket-lb=/host/cgroup
            {{- if $socketLB.pods }}
            - --socket-lb-pods
            {{- end }}
            {{- if $socketLB.localhost }}
            - --socket-lb-localhost
            {{- end }}
            {{- end }}
            {{- range $xdp.interfaces }}
            - {{ printf "--xdp=%s" . | quote }}
            {{- end }}
            {{- if $xdp.generic }}
            - --xdp-generic
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          # A rollout goes on only once this pod follows the cluster. A request for /readyz cannot tell,
          # because the proxy that it replaces still has the port.
          startupProbe:
            exec:
              command: [/usr/local/bin/nftsvc, ready, /dev/shm/ready]
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          readinessProbe:
            {{- include "nftsvc.livez" . | nindent 12 }}
            periodSeconds: 2
          livenessProbe:
            {{- include "nftsvc.livez" . | nindent 12 }}
            periodSeconds: 10
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN{{ if $bpf }}, BPF{{ end }}{{ if $xdp.interfaces }}, PERFMON{{ end }}{{ if $socketLB.pods }}, NET_BROADCAST{{ end }}]
            {{- if $bpf }}
            # The runtimes' default profiles forbid writing to /sys/fs/bpf.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
            {{- end }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - name: config
              mountPath: /var/lib/kube-proxy
            {{- if $bpf }}
            - name: bpf
              mountPath: /sys/fs/bpf
            {{- end }}
            {{- if $socketLB.enabled }}
            - name: cgroup
              mountPath: /host/cgroup
              readOnly: true
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ if .Values.config }}nftsvc{{ else }}{{ .Values.configMap.name }}{{ end }}
        {{- if $bpf }}
        - name: bpf
          hostPath:
            path: /sys/fs/bpf
            type: Directory
        {{- end }}
        {{- if $socketLB.enabled }}
        - name: cgroup
          hostPath:
            path: {{ $socketLB.cgroup }}
            type: Directory
        {{- end }}
{{- end }}
