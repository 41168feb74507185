{{- if .Values.cleanup.enabled -}}
{{- if .Release.IsUpgrade }}
{{- fail "cleanup.enabled would remove the rules of a running install: see the rollback in docs/install.md" }}
{{- end -}}
# Removes our tables and socket programs from every node. Apply it once another proxy has its rules there.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nftsvc-cleanup
  namespace: {{ .Release.Namespace }}
  labels:
    k8s-app: nftsvc-cleanup
spec:
  selector:
    matchLabels:
      k8s-app: nftsvc-cleanup
  template:
    metadata:
      labels:
        k8s-app: nftsvc-cleanup
    spec:
      {{- include "nftsvc.onTheNode" . | nindent 6 }}
      nodeSelector:
        {{- toYaml .Values.nodeSelector | nindent 8 }}
      # On a node that still runs the daemon, the pod stays pending.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  k8s-app: nftsvc
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: cleanup
          {{- include "nftsvc.image" . | nindent 10 }}
          command: [/usr/local/bin/nftsvc, cleanup]
          securityContext:
            privileged: true
          volumeMounts:
            - name: bpf
              mountPath: /sys/fs/bpf
      containers:
        # A DaemonSet's pod cannot finish, so being ready stands for that.
        - name: done
          image: {{ .Values.cleanup.pauseImage | quote }}
      volumes:
        - name: bpf
          hostPath:
            path: /sys/fs/bpf
            type: Directory
{{- end }}
