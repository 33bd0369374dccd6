{{- if and .Values.monitoring.alerts.enabled (include "podtrain.usesOperator" (dict "root" . "kind" "PrometheusRule")) }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "podtrain.metadata" (dict "root" . "name" "podtrain" "labels" .Values.monitoring.labels) }}
spec:
  {{- include "podtrain.alerts" . | nindent 2 }}
{{- end }}
