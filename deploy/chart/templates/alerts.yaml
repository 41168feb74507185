{{- if .Values.alerts.enabled -}}
{{- $node := "{{ $labels.node }}" -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: nftsvc
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (dict "k8s-app" "nftsvc") (.Values.alerts.labels | default dict) | toYaml | nindent 4 }}
spec:
  groups:
    - name: nftsvc
      rules:
        - alert: NftsvcDown
          expr: up{job="nftsvc"} == 0 or absent(up{job="nftsvc"})
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: nftsvc does not answer on {{ $node }}, so its rules may not follow the cluster.
        - alert: NftsvcHearsNoApiServer
          expr: max without (kind) (nftsvc_watch_silence_seconds{job="nftsvc"}) > 300
          for: 1m
          labels:
            severity: critical
          annotations:
            summary: nftsvc on {{ $node }} has not heard from the API server for five minutes.
        - alert: NftsvcCannotCommit
          expr: increase(kubeproxy_sync_proxy_rules_nftables_sync_failures_total{job="nftsvc"}[2m]) > 0
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: The kernel of {{ $node }} keeps refusing the changes of nftsvc.
        - alert: NftsvcSlowToFollow
          expr: histogram_quantile(0.99, sum by (node, le) (rate(kubeproxy_network_programming_duration_seconds_bucket{job="nftsvc"}[10m]))) > 10
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: Changes of endpoints take more than 10 s to reach the rules of {{ $node }}.
{{- end }}
