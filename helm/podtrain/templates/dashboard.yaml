{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
apiVersion: v1
kind: ConfigMap
{{ include "podtrain.metadata" (dict "root" $ "name" "podtrain-dashboard" "labels" .labels "annotations" .annotations) }}
data:
  podtrain.json: |
    {{- $.Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
