{{- define "nftsvc.image" -}}
image: {{ .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end }}

{{/* What the daemon's pods and the clean-up's have in common. */}}
{{- define "nftsvc.onTheNode" -}}
hostNetwork: true
priorityClassName: {{ .Values.priorityClassName | quote }}
tolerations:
  {{- toYaml .Values.tolerations | nindent 2 }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "nftsvc.livez" -}}
httpGet:
  host: {{ .Values.health.host | quote }}
  port: {{ .Values.health.port }}
  path: /livez
timeoutSeconds: 5
{{- end }}
