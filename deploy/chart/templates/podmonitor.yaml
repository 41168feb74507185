{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: nftsvc
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (dict "k8s-app" "nftsvc") (.Values.podMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  jobLabel: k8s-app
  selector:
    matchLabels:
      k8s-app: nftsvc
  podMetricsEndpoints:
    # The pod declares no port, so the address is put together here.
    - relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_container_name]
          regex: nftsvc
        - sourceLabels: [__meta_kubernetes_pod_ip]
          regex: ([0-9.]+)
          targetLabel: __address__
          replacement: "${1}:{{ .Values.podMonitor.port }}"
        - sourceLabels: [__meta_kubernetes_pod_ip]
          regex: (.*:.*)
          targetLabel: __address__
          replacement: "[${1}]:{{ .Values.podMonitor.port }}"
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
{{- end }}
