{{- with .Values.config }}
{{- $defaults := dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration" -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: nftsvc
  namespace: {{ $.Release.Namespace }}
data:
  {{- with $.Values.apiServer }}
  {{- $_ := set $defaults "clientConnection" (dict "kubeconfig" "/var/lib/kube-proxy/kubeconfig.conf") }}
  # As with kube-proxy, --master alone would go without the pod's credentials.
  kubeconfig.conf: |
    apiVersion: v1
    kind: Config
    clusters:
      - name: default
        cluster:
          server: {{ quote . }}
          certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
    users:
      - name: default
        user:
          tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
    contexts:
      - name: default
        context: {cluster: default, user: default}
    current-context: default
  {{- end }}
  {{ $.Values.configMap.key }}: |
    {{- merge (deepCopy .) $defaults | toYaml | nindent 4 }}
{{- end }}
