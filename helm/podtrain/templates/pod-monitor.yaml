{{- if include "podtrain.usesOperator" (dict "root" . "kind" "PodMonitor") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "podtrain.metadata" (dict "root" . "name" "podtrain" "labels" .Values.monitoring.labels) }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: podtrain
  podMetricsEndpoints:
    - port: metrics
      interval: {{ int .Values.monitoring.scrapeSeconds }}s
{{- end }}
